"""Whole programs, under `python -m restow` and without it."""

from pathlib import Path

import pytest
from programs import run

LAUNCH = ("-m", "restow")

TRAINING = """
    import torch
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(30):
        x = torch.randn(32, 64 + step * 37 % 400, 512, device="cuda")
        loss = (model(x) - x).square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        print(loss.item().hex())
"""


def test_losses_are_the_defaults_bit_for_bit_and_a_journal_is_kept(tmp_path: Path) -> None:
    default, ours = (
        run(tmp_path, TRAINING, *launcher, CUBLAS_WORKSPACE_CONFIG=":4096:8").stdout
        for launcher in [(), (*LAUNCH, "--journal", "journal")]
    )
    assert default == ours and len(set(ours.split())) == 30
    journal = (tmp_path / "journal").read_text()
    assert journal.startswith("# restow journal 2") and "\nt " in journal and journal[-1] == "\n"


def test_accelerate_launches_its_program_with_restow_and_the_budget(tmp_path: Path) -> None:
    source = """
        import accelerate, pytest, restow, torch
        ones = torch.ones(64 << 20, dtype=torch.uint8, device=accelerate.Accelerator().device)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 30, dtype=torch.uint8, device=ones.device)
        print(restow.statistics().allocated_bytes)
    """
    launcher = (*LAUNCH, "--budget", "1G", "accelerate", "launch", "--num_processes", "1")
    assert run(tmp_path, source, *launcher).stdout.split()[-1] == str(64 << 20)


def test_a_forked_process_has_a_journal_of_its_own(tmp_path: Path) -> None:
    source = """
        import os, torch
        child = os.fork()
        torch.empty(1024 if child else 2048, dtype=torch.uint8, device="cuda")
        if child:
            print(os.wait()[0])
    """
    child = run(tmp_path, source, *LAUNCH, "--journal", "j").stdout.strip()
    assert " 1024 " in (tmp_path / "j").read_text()
    assert " 2048 " in (tmp_path / f"j.pid{child}").read_text()


@pytest.mark.parametrize("launcher", [LAUNCH, ()])
def test_a_program_that_names_cuda_malloc_async(tmp_path: Path, launcher: tuple[str, ...]) -> None:
    source = """
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        import torch, restow.torch
        restow.torch.install()
        ones, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            twos = ones + ones
        graph.replay(), torch.cuda.empty_cache()
        assert twos.eq(2).all() and restow.statistics().allocated_bytes >= 4 << 20
        assert torch.cuda.memory_allocated() >= 4 << 20
    """
    assert run(tmp_path, source, *launcher).stderr.count("cudaMallocAsync") == 1


def test_a_budget_may_be_a_share_of_the_device(tmp_path: Path) -> None:
    source = """
        import torch
        one_percent = torch.cuda.mem_get_info()[1] // 100
        torch.empty(one_percent, dtype=torch.uint8, device="cuda")
        torch.empty(3 * one_percent, dtype=torch.uint8, device="cuda")
    """
    ended = run(tmp_path, source, *LAUNCH, "--budget", "2%", status=1)
    assert "restow's budget allows" in ended.stderr


@pytest.mark.parametrize("attempt", range(8))
def test_a_daemon_thread_may_allocate_during_exit(tmp_path: Path, attempt: int) -> None:
    source = f"""
        import random, threading, time, torch
        def allocate():
            while True:
                kept[random.randrange(8)] = torch.zeros(random.randrange(1 << 24), device="cuda")
        kept = {{0: torch.zeros(1, device="cuda")}}
        threading.Thread(target=allocate, daemon=True).start()
        time.sleep(0.1 + {attempt} / 50)
    """
    run(tmp_path, source, *LAUNCH)


def test_every_other_tensor_leaves_under_a_cap(tmp_path: Path) -> None:
    source = """
        import torch
        block = lambda mib: torch.ones(mib << 20, dtype=torch.uint8, device="cuda")
        weights = [pair[0] for pair in [(block(10), block(12)) for _ in range(130)]]
        torch.cuda.empty_cache()
        caches = [block(64) for _ in range(24)]
    """
    run(tmp_path, source, *LAUNCH, "--budget", f"{130 * 22}M")


def test_installing_too_late_is_an_error(tmp_path: Path) -> None:
    source = "import torch, restow.torch; torch.ones(1).cuda(); restow.torch.install()"
    assert "install() earlier" in run(tmp_path, source, status=1).stderr


def test_cupy(tmp_path: Path) -> None:
    source = """
        import cupy, pytest, restow, restow.cupy
        restow.cupy.install(budget="256MiB")
        for _ in range(20):
            with cupy.cuda.Stream(non_blocking=True):
                array = cupy.ones(16 << 20, dtype="int32")
                assert int((array + 1).sum()) == 32 << 20
        assert restow.statistics().allocated_bytes == 64 << 20
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(200 << 20, dtype="uint8")
        del array
        assert cupy.zeros(200 << 20, dtype="uint8").max() == 0
        cupy.get_default_memory_pool().set_limit(size=16 << 20)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(32 << 20, dtype="uint8")
        with cupy.cuda.Stream.ptds:
            assert cupy.ones(1 << 20).sum() == 1 << 20
    """
    run(tmp_path, source)


def test_a_cupy_graph_writes_no_array_that_was_made_after_it(tmp_path: Path) -> None:
    source = """
        import cupy, restow.cupy
        restow.cupy.install()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            ones = cupy.ones(8 << 20, "float32")
            ones + ones
            stream.begin_capture()
            threes = (ones + ones) + ones
            graph = stream.end_capture()
        stream.synchronize()
        others = [cupy.full(8 << 20, 7, "float32") for _ in range(12)]
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()
        assert (threes == 3).all() and all((other == 7).all() for other in others)
    """
    run(tmp_path, source)


@pytest.mark.parametrize("install", ["", "restow.cupy.install()"])
def test_cupys_default_pool_answers_as_its_own_does(tmp_path: Path, install: str) -> None:
    source = f"""
        import cupy, restow, restow.cupy
        early = cupy.empty(100, "uint8")
        {install}
        pool = cupy.get_default_memory_pool()
        small, large = cupy.empty(400, "uint8"), pool.malloc(64 << 20)
        assert pool.total_bytes() >= pool.used_bytes() == 1024 + (64 << 20)
        del large
        assert pool.used_bytes() == 1024 and pool.free_bytes() >= 64 << 20
        pool.free_all_blocks()
        assert restow.statistics().reserved_bytes <= 2 << 20 and pool.total_bytes() <= 4 << 20
    """
    run(tmp_path, source)
