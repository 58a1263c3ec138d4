"""The wheel with no GPU. `check.py` provides the stand-in driver, and as `torch` a package with
PyTorch's real headers and core libraries but almost no Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from programs import run

import restow
from restow import _glue, _library
from restow._settings import parse_budget, parse_size

LAUNCH = ("-m", "restow")


@pytest.mark.parametrize(
    ("text", "size"),
    [(0, 0), (7 << 20, 7 << 20), ("20GiB", 20 << 30), ("20G", 20 << 30), ("1.5 gb", 1_500_000_000)],
)
def test_sizes_are_read(text: str | int, size: int) -> None:
    assert parse_size(text) == size


@pytest.mark.parametrize("text", [-1, "", 20, "20", "80%", "lots", "1,5GB", True, 0.5, "1.5b"])
def test_what_is_no_size_is_refused(text: str | int) -> None:
    with pytest.raises(restow.RestowError, match="not a size"):
        parse_size(text)


def test_a_budget_may_be_a_share_of_the_device() -> None:
    assert parse_budget("80%")[1] == 0.8 and parse_budget("1M") == (1 << 20, 1)
    for text in ("0%", "101%"):
        with pytest.raises(restow.RestowError, match="not a share"):
            parse_budget(text)


@pytest.mark.parametrize(
    ("words", "overflow"),
    [("--overflow", "spare"), ("--overflow 8G", "8G"), ("--budget 1G --overflow -u", "spare")],
)
def test_the_overflow_needs_no_size(tmp_path: Path, words: str, overflow: str) -> None:
    source = "import os; print(os.environ['RESTOW'])"
    assert run(tmp_path, source, *LAUNCH, *words.split()).stdout.endswith(f"overflow={overflow}\n")


@pytest.mark.parametrize("size", ["8X", "50%"])
def test_a_bad_overflow_is_not_taken_for_the_script(tmp_path: Path, size: str) -> None:
    assert "not a size" in run(tmp_path, "", *LAUNCH, "--overflow", size, status=2).stderr


def test_a_script_runs_as_it_would_alone(tmp_path: Path) -> None:
    source = "import sys; print(__name__, sys.argv, sys.path, 'torch' in sys.modules); exit(3)"
    assert run(tmp_path, source, *LAUNCH, status=3).stdout == run(tmp_path, source, status=3).stdout


def test_a_modules_own_options_reach_it(tmp_path: Path) -> None:
    source = "import sys; print(sys.argv[1:])"
    ended = run(tmp_path, source, *LAUNCH, "--budget", "1GiB", "-m", "program", "--budget", "-m")
    assert ended.stdout == "['--budget', '-m', 'program.py']\n"


def test_the_script_and_the_processes_that_it_starts_get_restow(tmp_path: Path) -> None:
    source = """
        import multiprocessing, os, torch, restow.torch
        def report():
            print(torch.allocator_is_restows(), os.path.basename(restow.torch._installed.journal))
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=report)
            child.start(), child.join(), report()
    """
    child, parent = run(tmp_path, source, *LAUNCH, "--journal", "j").stdout.splitlines()
    assert parent == "True j" and child.startswith("True j.pid")


REPORT = """
    import torch, restow.torch
    print(torch.allocator_is_restows(), restow.torch._installed and restow.torch._installed.budget)
"""


@pytest.mark.parametrize(
    ("value", "expected"),
    [("--budget 1G", f"True {2**30}"), ("1", f"True {2**64 - 1}"), ("0", "False None")],
)
def test_one_variable_switches_restow_on(tmp_path: Path, value: str, expected: str) -> None:
    assert run(tmp_path, REPORT, RESTOW=value).stdout == expected + "\n"


@pytest.mark.parametrize("value", ["yes", "--budget", "--budget '"])
def test_a_bad_variable_is_refused(tmp_path: Path, value: str) -> None:
    assert "RESTOW must be 1, 0 or" in run(tmp_path, REPORT, status=1, RESTOW=value).stderr


def test_a_child_that_replaces_its_path_keeps_restow_and_its_budget(tmp_path: Path) -> None:
    (tmp_path / "child.py").write_text("if True:" + REPORT)
    source = f"""
        import os, subprocess, sys
        path = {{"PYTHONPATH": {os.environ["PYTHONPATH"]!r}}}
        subprocess.run([sys.executable, "child.py"], env=os.environ | path, check=True)
    """
    assert run(tmp_path, source, *LAUNCH, "--budget", "1G").stdout == f"True {2**30}\n"


def test_the_launcher_works_outside_site_packages(tmp_path: Path) -> None:
    (tmp_path / "target").mkdir()
    (tmp_path / "target/restow").symlink_to(Path(restow.__file__).parent)
    source = """
        import os, subprocess, sys
        print(os.environ["PYTHONPATH"].count("_site"))
        del os.environ["RESTOW"]
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
    """
    path = os.pathsep.join([str(tmp_path / "target"), os.environ["PYTHONPATH"]])
    ended = run(tmp_path, source, *LAUNCH, PYTHONPATH=path)
    assert ended.stdout == "1\n" and not ended.stderr


def test_the_wheel_carries_fit_and_map(tmp_path: Path) -> None:
    (tmp_path / "buffers.csv").write_text("id,lower,upper,size\nconv1,0,10,4096\n")
    command = Path(sys.executable).with_name("restow")
    report = subprocess.check_output([command, "fit", "buffers.csv"], cwd=tmp_path, text=True)
    subprocess.run([command, "map", "buffers.csv", "-o", "map.html"], cwd=tmp_path, check=True)
    assert "stable" in report and (tmp_path / "map.html").read_text().startswith("<!doctype html>")


def test_an_installed_command_is_launched(tmp_path: Path) -> None:
    (tmp_path / "bin").mkdir()
    command = tmp_path / "bin/launcher"
    command.write_text(f'#!/bin/sh\nshift\nexec {sys.executable} "$@"\n')
    command.chmod(0o755)
    path = os.pathsep.join([str(command.parent), os.environ["PATH"]])
    ended = run(tmp_path, REPORT, *LAUNCH, "--budget", "1G", "launcher", "launch", PATH=path)
    assert ended.stdout == f"True {2**30}\n"


@pytest.mark.parametrize("first", ["", "import torch"])
def test_a_program_that_names_another_backend_runs_on_restow(tmp_path: Path, first: str) -> None:
    source = f"""
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync,max_split_size_mb:64"
        {first}
        import restow.torch
        restow.torch.install()
        import torch
        print(torch.allocator_is_restows(), os.environ["PYTORCH_CUDA_ALLOC_CONF"])
    """
    ended = run(tmp_path, source)
    assert ended.stdout == "True max_split_size_mb:64,expandable_segments:True\n"
    assert ended.stderr.count("cudaMallocAsync") == 1


def test_python_finds_virtual_memory_in_the_settings_and_pytorch_does_not(tmp_path: Path) -> None:
    source = """
        import ctypes, os, subprocess, sys, torch
        name, c_library = "PYTORCH_CUDA_ALLOC_CONF", ctypes.CDLL(None)
        print(os.environ[name], c_library.getenv(name.encode()), flush=True)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, "program.py", "child"], env=os.environ.copy())
    """
    assert run(tmp_path, source, *LAUNCH).stdout == "expandable_segments:True 0\n" * 2


def test_a_process_that_receives_a_ticket_gets_restow(tmp_path: Path) -> None:
    sender = "import pickle, torch; print(pickle.dumps(torch.UntypedStorage()._share_cuda_()))"
    receiver = f"""
        import pickle, torch
        print(pickle.loads({run(tmp_path, sender, *LAUNCH).stdout.strip()})[1])
        assert torch.allocator_is_restows()
    """
    assert run(tmp_path, receiver).stdout == "b'restow socket 0-2097152'\n"


def test_a_daemon_thread_that_python_ends_in_a_destructor_aborts_nothing(tmp_path: Path) -> None:
    source = """
        import ctypes, torch
        terminate, wait = ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev, ctypes.CDLL(None).usleep

        class EndsLast:
            def __del__(self, wait=wait, create=ctypes.CDLL(None).pthread_create, end=terminate,
                        thread=ctypes.byref(ctypes.c_ulong())):
                create(thread, None, end, None), wait(200_000)

        last = EndsLast()
    """
    run(tmp_path, source, status=-6)
    run(tmp_path, source, *LAUNCH)


def test_install_works_from_inside_and_only_one_way(tmp_path: Path) -> None:
    source = """
        import torch, restow.torch
        assert not torch.allocator_is_restows()
        restow.torch.install(budget="1GiB")
        restow.torch.install()
        print(torch.allocator_is_restows())
        restow.torch.install(budget="2GiB")
    """
    ended = run(tmp_path, source, status=1)
    assert ended.stdout == "True\n" and "restow: it is installed already" in ended.stderr


@pytest.mark.parametrize(
    ("first", "environment", "words"),
    [
        ("torch.cuda.is_initialized = lambda: True", {}, "install() earlier"),
        ("", {"CXX": "no-such-compiler"}, "needs a C++20 compiler"),
        ("", {"CXX": "false"}, "Use PyTorch 2.11"),
    ],
)
def test_a_refusal_names_the_way_out(
    tmp_path: Path, first: str, environment: dict[str, str], words: str
) -> None:
    source = f"import torch, restow.torch\n{first}\nrestow.torch.install()"
    message = run(tmp_path, source, status=1, **environment).stderr
    assert "RestowError: restow: " in message and words in message


@pytest.mark.parametrize(
    "option", [("--budget", "20"), ("--journal", "no/such/folder"), ("--journal", "program.py")]
)
def test_a_bad_option_is_refused_before_the_script_runs(
    tmp_path: Path, option: tuple[str, str]
) -> None:
    ended = run(tmp_path, "print('ran')", *LAUNCH, *option, status=2)
    assert option[1] in ended.stderr and not ended.stdout


@pytest.mark.parametrize("text", ["", "# restow journal 2\n+ 0 0 2097152\n"])
def test_an_earlier_journal_may_be_replaced(tmp_path: Path, text: str) -> None:
    (tmp_path / "j").write_text(text)
    assert run(tmp_path, "print('ran')", *LAUNCH, "--journal", "j").stdout == "ran\n"


def test_an_unknown_or_cpu_only_pytorch_is_refused(tmp_path: Path) -> None:
    with pytest.raises(restow.RestowError, match="not built for CUDA"):
        _glue.virtual_functions(tmp_path)
    real = Path(torch.__file__).parent
    shutil.copytree(real / "include/c10", tmp_path / "include/c10")
    (tmp_path / "lib").symlink_to(real / "lib")
    header = tmp_path / "include/c10/cuda/CUDACachingAllocator.h"
    known = "  virtual void init("
    header.write_text(header.read_text().replace(known, "  virtual void novel() {}\n" + known))
    with pytest.raises(restow.RestowError, match="has novel, which"):
        _glue.virtual_functions(tmp_path)


def test_the_librarys_statistics_are_read(tmp_path: Path) -> None:
    source = """
        import ctypes, restow
        from restow._library import check, library
        check(library().restow_allocate(0, None, 3_000_000, ctypes.c_void_p()))
        assert restow.statistics() == restow.Statistics(3_000_320, 4 << 20, 0, 2)
    """
    run(tmp_path, source)


def test_a_forked_worker_finishes_its_journal(tmp_path: Path) -> None:
    source = """
        import ctypes, multiprocessing, torch, restow.torch
        from restow._library import library
        def work():
            library().restow_record(0, restow.torch._installed.journal_of(0).encode())
            library().restow_allocate(0, None, 4096, ctypes.c_void_p())
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join()
        print(worker.pid)
    """
    worker = run(tmp_path, source, *LAUNCH, "--journal", "j").stdout.strip()
    assert " 4096 " in (tmp_path / f"j.pid{worker}").read_text()


def test_the_glue_allocates_within_pytorchs_core(tmp_path: Path) -> None:
    real, program = Path(torch.__file__).parent, tmp_path / "glue"
    libraries = [_glue.build(real, torch.__version__), _library.PATH, *real.glob("lib/libc10*.so")]
    source, flags = Path(__file__).with_name("glue.cpp"), _glue.compiler_flags(real)
    linking = ["-rdynamic", f"-Wl,-rpath,{real / 'lib'}", "-Wl,--allow-shlib-undefined"]
    compiler = os.environ["CXX"].split()
    subprocess.run([*compiler, *flags, source, *libraries, *linking, "-o", program], check=True)
    subprocess.run([program], check=True, timeout=120)
