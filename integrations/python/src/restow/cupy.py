"""restow as CuPy's allocator."""

import ctypes
import os
import weakref
from typing import Any

from ._library import NO_LIMIT, OUT_OF_MEMORY, RestowError, check, last_error, library, statistics
from ._settings import FilePath, Settings, Size

__all__ = ["install"]

# Streams that another library has allocations on. restow may yet record an event on them.
_kept_for_good: list[object] = []


class _Stream:
    """Keeps a CuPy stream from being destroyed until restow has forgotten it."""

    def __init__(self, device: int, stream: Any) -> None:  # noqa: ANN401
        self.address: int = stream.ptr
        # The default stream is never destroyed.
        if self.address != 0:
            weakref.finalize(self, self._forget, device, self.address, stream).atexit = False

    @staticmethod
    def _forget(device: int, address: int, stream: object) -> None:
        if library().restow_forget_stream(device, address) != 0:
            _kept_for_good.append(stream)


class _Allocation:
    def __init__(self, pointer: int | None, stream: _Stream) -> None:
        self.pointer, self.stream, self.free = pointer, stream, library().restow_free

    def __del__(self) -> None:
        self.free(self.pointer)


def install(
    *, budget: Size | None = None, overflow: Size = 0, journal: FilePath | None = None
) -> None:
    """Makes restow CuPy's allocator, for the arrays that are made from now on.

    The arguments are those of :func:`restow.torch.install`. With both installed they share one
    manager, so give the arguments to only one.
    """
    settings = Settings.of(budget, overflow, journal)
    import cupy

    restow, opened = library(), set[int]()
    streams = weakref.WeakValueDictionary[tuple[int, int], _Stream]()

    def open_device(device: int) -> None:
        if settings.budget != NO_LIMIT:
            check(restow.restow_set_budget(device, settings.budget))
        if settings.overflow > 0:
            check(restow.restow_set_overflow(device, settings.overflow))
        if settings.journal is not None:
            check(restow.restow_record(device, os.fsencode(settings.journal_of(device))))
        opened.add(device)

    def allocate(size: int) -> object:
        device, current = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
        if current.ptr == cupy.cuda.Stream.ptds.ptr:
            raise RestowError(
                "restow: the per-thread default stream cannot be used. Give each thread a "
                "cupy.cuda.Stream, and unset CUPY_CUDA_PER_THREAD_DEFAULT_STREAM."
            )
        # A graph uses its temporaries after they are freed. CuPy's pool keeps them to their stream.
        if current.ptr != 0 and current.is_capturing():
            return cupy.get_default_memory_pool().malloc(size)
        if device not in opened:
            open_device(device)
        key, pointer = (device, current.ptr), ctypes.c_void_p()
        stream = streams.get(key) or streams.setdefault(key, _Stream(device, current))
        status = restow.restow_allocate(device, stream.address, size, pointer)
        if status == OUT_OF_MEMORY:
            cause, held = last_error(), statistics(device).reserved_bytes
            limit = 0 if settings.budget == NO_LIMIT else settings.budget
            raise cupy.cuda.memory.OutOfMemoryError(size, held, limit) from cause
        check(status)
        owner = _Allocation(pointer.value, stream)
        memory = cupy.cuda.UnownedMemory(pointer.value or 0, size, owner, device)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocate)
    settings.finish_journals_at_exit()
