"""restow as CuPy's allocator."""

import ctypes
import gc
import os
from collections import Counter

from . import _sleep
from ._library import NO_LIMIT, OUT_OF_MEMORY, check, library, statistics
from ._settings import FilePath, Settings, Size

__all__ = ["install"]

_ROUNDING = 512
"""CuPy's own pool counts each array as a multiple of this."""


class _Allocation:
    """The memory of one array. `live` has the sum of the arrays' sizes on each device."""

    def __init__(self, pointer: int | None, device: int, size: int, live: Counter[int]) -> None:
        self.pointer, self.device, self.live = pointer, device, live
        self.size = size + -size % _ROUNDING
        self.free = library().restow_free
        live[device] += self.size

    def __del__(self) -> None:
        self.live[self.device] -= self.size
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

    from ._cupy_pool import DefaultPool

    restow, runtime = library(), cupy.cuda.runtime
    budgets, live, pool = dict[int, int](), Counter[int](), cupy.get_default_memory_pool()

    def open_device(device: int) -> None:
        limit = settings.budget_of(runtime.memGetInfo()[1])
        if limit != NO_LIMIT:
            check(restow.restow_set_budget(device, limit))
        if settings.overflow > 0:
            check(restow.restow_set_overflow(device, settings.overflow))
        if settings.journal is not None:
            check(restow.restow_record(device, os.fsencode(settings.journal_of(device))))
        # CuPy enables peer access whenever a kernel needs it, and does not tell its allocator.
        for peer in range(runtime.getDeviceCount()):
            if peer != device and runtime.deviceCanAccessPeer(peer, device):
                check(restow.restow_allow_peer(device, peer))
        budgets[device] = limit

    def allocate(size: int) -> object:
        device, stream = runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        if device not in budgets:
            open_device(device)
        pointer, pool_limit = ctypes.c_void_p(), pool.get_limit()

        def attempt() -> int:
            if 0 < pool_limit < live[device] + size:
                return OUT_OF_MEMORY
            return int(restow.restow_allocate(device, stream, size, pointer))

        if (status := attempt()) == OUT_OF_MEMORY:
            # CuPy's own pool also frees the arrays that only cycles hold, before it gives up.
            gc.collect()
            status = attempt()
        if status == OUT_OF_MEMORY:
            limit = min(budgets[device], pool_limit or NO_LIMIT) % NO_LIMIT
            raise cupy.cuda.memory.OutOfMemoryError(size, statistics(device).reserved_bytes, limit)
        check(status)
        owner = _Allocation(pointer.value, device, size, live)
        memory = cupy.cuda.UnownedMemory(pointer.value or 0, size, owner, device)
        return cupy.cuda.MemoryPointer(memory, 0)

    restow.restow_initialize()
    cupy.cuda.set_allocator(allocate)
    # CuPy has no public way to replace its default pool.
    cupy._default_memory_pool = DefaultPool(pool, allocate, live)
    settings.finish_at_exit()
    _sleep.note_installed()
