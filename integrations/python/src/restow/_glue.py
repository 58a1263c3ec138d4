"""Builds the C++ glue for the PyTorch that is installed, once, and keeps it in the user's cache.

PyTorch's allocator is a C++ class whose table of virtual functions changes with each release, so no
one binary could serve.
"""

import ctypes
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from . import _library
from ._library import RestowError, say

SOURCES = Path(__file__).with_name("glue")
_HEADERS = ("c10/cuda/CUDACachingAllocator.h", "c10/core/CachingDeviceAllocator.h")
_LIBRARIES = {"allocator": ("c10", "c10_cuda"), "operations": ("c10", "torch_cpu")}
_WAY_OUT = "Use PyTorch 2.11 to 2.16 for CUDA, or run without restow."


def is_built_for_cuda(torch: Path) -> bool:
    return (torch / "lib/libc10_cuda.so").exists()


def virtual_functions(torch: Path) -> set[str]:
    """The names of the allocator's virtual functions, in the PyTorch package at that path."""
    if not is_built_for_cuda(torch):
        raise RestowError(f"restow: this PyTorch was not built for CUDA on Linux. {_WAY_OUT}")
    text = "".join((torch / "include" / header).read_text() for header in _HEADERS)
    classes = re.findall(r"^\w+ [\w ]*(?:CUDA|Device)Allocator : .*?^};", text, re.M | re.S)
    names = set(re.findall(r"^ *virtual [^(~]*?(\w+)\(", "".join(classes), re.M))
    # One that the glue does not know would keep its default, which may skip something in silence.
    glue = (SOURCES / "allocator.cpp").read_text()
    if unknown := sorted(name for name in names if not re.search(rf"[ *]{name}\(", glue)):
        raise RestowError(
            f"restow: this PyTorch's allocator has {', '.join(unknown)}, which restow does not "
            f"know yet. {_WAY_OUT}"
        )
    return names


def cuda_headers(torch: Path) -> Path:
    """A folder with all of CUDA's headers. PyTorch's wheels bring one, as part of Triton."""
    folders = [
        Path(entry, "triton/backends/nvidia/include") for entry in [str(torch.parent), *sys.path]
    ]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    for folder in folders:
        if (folder / "crt/host_defines.h").exists():
            return folder
    raise RestowError("restow: CUDA's headers were not found: install triton, or set CUDA_HOME")


def compiler_flags(torch: Path) -> list[str]:
    defines = [f"-DHAS_{name}" for name in sorted(virtual_functions(torch))]
    includes = ["-isystem", str(torch / "include"), "-isystem", str(cuda_headers(torch))]
    return ["-std=c++20", *includes, *defines]


def load(part: str, torch: ModuleType) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(Path(torch.__file__ or "").parent, torch.__version__, part)))


def build(torch: Path, version: str, part: str = "allocator") -> Path:
    """The path of the library of one part of the glue, for the PyTorch package at that path."""
    libraries = [_library.PATH, *(torch / f"lib/lib{name}.so" for name in _LIBRARIES[part])]
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *compiler_flags(torch),
        *[
            "-O2",
            "-DNDEBUG",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            str(SOURCES / f"{part}.cpp"),
        ],
        *map(str, libraries),
    ]
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]*"))]
    key = hashlib.sha256(repr((version, command, sources)).encode()).hexdigest()[:20]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "restow")
    built = cache / f"torch-{key}.so"
    if built.exists():
        return built
    say(f"building its {part} for PyTorch {version}, this once")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # The processes of one job may all get here at once.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            output = Path(folder, built.name)
            subprocess.run([*command, "-o", output], check=True, capture_output=True, text=True)
            output.replace(built)
    except OSError as error:
        raise RestowError(
            f"restow: cannot build for PyTorch: {error}. It needs a C++20 compiler (set CXX) and a "
            "cache folder to write to (set XDG_CACHE_HOME)."
        ) from error
    except subprocess.CalledProcessError as error:
        raise RestowError(
            f"restow: the build for PyTorch {version} failed. {_WAY_OUT}\n{error.stderr[:2000]}"
        ) from None
    return built
