"""restow as CuPy's allocator."""

import ctypes
import gc
import os

from ._library import NO_LIMIT, OUT_OF_MEMORY, check, last_error, library, statistics
from ._settings import FilePath, Settings, Size

__all__ = ["install"]


class _Allocation:
    def __init__(self, pointer: int | None) -> None:
        self.pointer, self.free = pointer, library().restow_free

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

    restow, runtime = library(), cupy.cuda.runtime
    budgets: dict[int, int] = {}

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
        pointer = ctypes.c_void_p()
        status = restow.restow_allocate(device, stream, size, pointer)
        if status == OUT_OF_MEMORY:
            # CuPy's own pool also frees the arrays that only cycles hold, before it gives up.
            gc.collect()
            status = restow.restow_allocate(device, stream, size, pointer)
        if status == OUT_OF_MEMORY:
            cause, held = last_error(), statistics(device).reserved_bytes
            limit = 0 if budgets[device] == NO_LIMIT else budgets[device]
            raise cupy.cuda.memory.OutOfMemoryError(size, held, limit) from cause
        check(status)
        owner = _Allocation(pointer.value)
        memory = cupy.cuda.UnownedMemory(pointer.value or 0, size, owner, device)
        return cupy.cuda.MemoryPointer(memory, 0)

    restow.restow_initialize()
    cupy.cuda.set_allocator(allocate)
    settings.finish_journals_at_exit()
