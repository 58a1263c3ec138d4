"""Checks the C library and the wheel with no GPU. `cargo xtask test python` runs it, with the tools
of check-requirements.txt, the stand-in driver on the loader's path, and a folder to keep downloads
in."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
C_LIBRARY = HERE.parents[1] / "crates/restow-c"
TOOLS = Path(sys.executable).parent
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]

# The oldest and the newest PyTorch, each with what it installs for CUDA's headers and runtime.
RELEASES = [
    ["torch==2.11.0", "triton==3.6.0", "nvidia-cuda-runtime==13.0.96"],
    ["torch==2.16.0", "triton==3.9.0", "nvidia-cuda-runtime==13.2.86"],
]
WANTED = (
    "torch/include/ATen/",
    "torch/include/c10/",
    "torch/include/torch/csrc/",
    "torch/include/torch/headeronly/",
    "torch/lib/libc10",
    "torch/version.py",
    "triton/backends/nvidia/include/",
    "nvidia/cu13/lib/libcudart",
)


def run(*command: str | Path, **environment: str | Path) -> None:
    print("$", *command, file=sys.stderr)
    added = {name: str(value) for name, value in environment.items()}
    subprocess.run(command, check=True, cwd=HERE, env=os.environ | added)


def bare_torch(kept: Path, release: list[str]) -> Path:
    """A folder with the few megabytes of a release that the glue is built against."""
    folder = kept / "-".join(release).replace("==", "-")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=kept) as scratch:
            run(TOOLS / "pip", "download", "--quiet", "--no-deps", "--dest", scratch, *release)
            for path in Path(scratch).glob("*.whl"):
                with zipfile.ZipFile(path) as wheel:
                    names = [name for name in wheel.namelist() if name.startswith(WANTED)]
                    wheel.extractall(Path(scratch, "unpacked"), names)
            Path(scratch, "unpacked").rename(folder)
    shutil.copy(HERE / "tests/bare_torch.py", folder / "torch/__init__.py")
    return folder


def check_the_manylinux_tag(wheel: Path) -> None:
    """The wheel must claim no older systems than auditwheel finds that it runs on."""
    report = subprocess.check_output([TOOLS / "auditwheel", "show", wheel], text=True)
    found = re.search(
        r'consistent with the following platform tag: "manylinux_2_(\d+)', " ".join(report.split())
    )
    claimed = re.search(r"-manylinux_2_(\d+)", wheel.name)
    assert found and claimed and int(found[1]) <= int(claimed[1]), report


def check_that_a_missing_cargo_is_named(scratch: Path) -> None:
    command = [str(TOOLS / "hatchling"), "build", "-t", "wheel", "-d", str(scratch)]
    without_cargo = os.environ | {"PATH": str(scratch)}
    ended = subprocess.run(command, cwd=HERE, env=without_cargo, capture_output=True, text=True)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr, ended.stderr
    assert "`cargo` is not on the PATH" in ended.stderr and "rustup" in ended.stderr, ended.stderr


def install_the_wheel(scratch: Path) -> Path:
    """Returns the Python of a fresh environment that has it."""
    check_that_a_missing_cargo_is_named(scratch)
    run(TOOLS / "hatchling", "build", "-t", "wheel", "-d", scratch, RESTOW_CARGO_PROFILE="dev")
    run(sys.executable, "-m", "venv", "--without-pip", scratch / "fresh")
    python, wheel = scratch / "fresh/bin/python", next(scratch.glob("*.whl"))
    check_the_manylinux_tag(wheel)
    # With nothing on the PATH, so with no cargo.
    run(TOOLS / "pip", "--python", python, "install", "--quiet", wheel, "pytest", PATH=scratch)
    return python


def check_the_c_library(scratch: Path, library: Path) -> None:
    sources, flags = list(C_LIBRARY.glob("tests/*.c")), ["-std=gnu11", f"-I{C_LIBRARY / 'include'}"]
    run("cc", *flags, *WARNINGS, *sources, library, "-pthread", "-ldl", "-o", scratch / "library")
    run(scratch / "library")
    run(TOOLS / "clang-tidy", "--quiet", *sources, "--", *flags)


def main() -> None:
    kept = Path(sys.argv[1])
    run(TOOLS / "ruff", "format", "--check")
    run(TOOLS / "ruff", "check")
    run(TOOLS / "mypy")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        python = install_the_wheel(scratch)
        package = next(scratch.glob("fresh/lib/*/site-packages/restow"))
        check_the_c_library(scratch, package / "librestow_c.so")
        sys.path.insert(0, str(package.parent))
        glue, sources = importlib.import_module("restow._glue"), HERE.glob("src/restow/glue/*.cpp")
        for release in RELEASES:
            folder = bare_torch(kept, release)
            flags = [*glue.compiler_flags(folder / "torch"), f"-I{C_LIBRARY / 'include'}"]
            tests = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_installing.py"]
            compiler = " ".join(["c++", *WARNINGS])
            run(python, *tests, PYTHONPATH=folder, XDG_CACHE_HOME=scratch, CXX=compiler)
        run(TOOLS / "clang-tidy", "--quiet", *sources, "tests/glue.cpp", "--", *flags)


if __name__ == "__main__":
    main()
