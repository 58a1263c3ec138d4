"""Stands in for ``torch/__init__.py``, in a package with PyTorch's real core libraries."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

from .version import __version__

__all__ = ["UntypedStorage", "__version__", "allocator_is_restows", "cuda"]

cuda = SimpleNamespace(is_initialized=lambda: False, _lazy_call=lambda _: None)
_C = SimpleNamespace(_accelerator_setAllocatorSettings=lambda _: None)


class UntypedStorage:
    def _share_cuda_(self) -> tuple[int, bytes]:
        return 0, b"restow socket 0-2097152"


_core = ctypes.CDLL(str(Path(__file__).parent / "lib/libc10_cuda.so"))
_allocator = ctypes.c_void_p.in_dll(_core, "_ZN3c104cuda20CUDACachingAllocator9allocatorE")
_own = _allocator.value


def allocator_is_restows() -> bool:
    return _allocator.value != _own
