"""The C library, as Python sees it. ``glue/restow.h`` describes each function."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("librestow_c.so")
OUT_OF_MEMORY = 1
_BAD_POINTER = 2
NO_LIMIT = 2**64 - 1


class RestowError(RuntimeError):
    """restow cannot do what was asked. The message says why, and what to do instead."""


@dataclass(frozen=True)
class Statistics:
    """One device's figures. PyTorch's own statistics also count its graphs' memory."""

    allocated_bytes: int
    reserved_bytes: int
    overflow_bytes: int
    """The part of the allocated bytes that lies in host memory."""
    driver_mappings: int
    """How often a piece of memory was mapped. It stops rising once steps repeat."""
    spilled_bytes: int = 0
    """All that paging has copied to the host."""
    fetched_bytes: int = 0
    """All that paging has copied back."""
    pinned_bytes: int = 0
    """The host memory that paging and sleep hold."""
    crossed_bytes: int = 0
    """What the spilled and fetched bytes came to on the link, where some of them were packed."""
    packed_bytes: int = 0
    """The part of the reserved bytes that holds packed tensors."""


class _Counter(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("now", "peak", "total")]


class _Statistics(ctypes.Structure):
    _fields_ = [
        ("allocations", _Counter),
        ("requested_bytes", _Counter),
        ("allocated_bytes", _Counter),
        ("reserved_bytes", _Counter),
        ("overflow_bytes", _Counter),
        ("driver_allocations", ctypes.c_uint64),
        ("driver_mappings", ctypes.c_uint64),
        ("retries", ctypes.c_uint64),
    ]


class _Paging(ctypes.Structure):
    _fields_ = [
        (f"{name}_bytes", ctypes.c_uint64)
        for name in ("host", "pinned", "spilled", "fetched", "crossed", "packed")
    ]


@functools.cache
def library() -> ctypes.CDLL:
    loaded, device, pointer = ctypes.CDLL(str(PATH)), ctypes.c_int, ctypes.c_void_p
    loaded.restow_allocate.argtypes = [device, pointer, ctypes.c_size_t, ctypes.POINTER(pointer)]
    loaded.restow_free.argtypes = [pointer]
    loaded.restow_set_budget.argtypes = [device, ctypes.c_uint64]
    loaded.restow_set_overflow.argtypes = [device, ctypes.c_uint64]
    loaded.restow_read_statistics.argtypes = [device, ctypes.POINTER(_Statistics)]
    loaded.restow_read_paging.argtypes = [device, ctypes.POINTER(_Paging)]
    loaded.restow_keep.argtypes = [pointer]
    loaded.restow_record.argtypes = [device, ctypes.c_char_p]
    loaded.restow_sleep.argtypes = [device, ctypes.c_char_p, ctypes.c_bool]
    loaded.restow_get_tag.restype = ctypes.c_char_p
    loaded.restow_last_error.restype = ctypes.c_char_p
    return loaded


def say(message: str) -> None:
    """Tells the user of something that restow has changed about their program."""
    print(f"restow: {message}", file=sys.stderr)


def last_error() -> RestowError:
    return RestowError(library().restow_last_error().decode())


def check(status: int) -> None:
    if status != 0:
        raise last_error()


def statistics(device: int = 0) -> Statistics:
    """A device's figures, which are zero until restow has allocated on it."""
    read, paging = _Statistics(), _Paging()
    check(library().restow_read_paging(device, paging))
    check(library().restow_read_statistics(device, read))
    return Statistics(
        allocated_bytes=read.allocated_bytes.now,
        reserved_bytes=read.reserved_bytes.now,
        overflow_bytes=read.overflow_bytes.now,
        driver_mappings=read.driver_mappings,
        spilled_bytes=paging.spilled_bytes,
        fetched_bytes=paging.fetched_bytes,
        pinned_bytes=paging.pinned_bytes,
        crossed_bytes=paging.crossed_bytes,
        packed_bytes=paging.packed_bytes,
    )


def keep(tensor: Any) -> None:  # noqa: ANN401
    """Keeps the memory of a PyTorch tensor or a CuPy array on the device until it is freed.

    It is for memory that is reached in a way that paging cannot see, such as through a table of
    pointers that a kernel of your own wrote.
    """
    is_torchs = hasattr(tensor, "untyped_storage")
    status = library().restow_keep(
        tensor.untyped_storage().data_ptr() if is_torchs else tensor.data.ptr
    )
    # Memory that is not restow's is never paged.
    check(0 if status == _BAD_POINTER else status)
