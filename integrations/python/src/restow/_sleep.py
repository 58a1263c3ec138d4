"""Sleep: giving the device's memory back for a while, with every address kept."""

import contextlib
import sys
from collections.abc import Iterator

from ._library import OUT_OF_MEMORY, RestowError, check, last_error, library

_ALL_DEVICES = -1

# Whether restow is the allocator of PyTorch or CuPy in this process.
_is_installed = False


def note_installed() -> None:
    global _is_installed
    _is_installed = True


def _encoded(tag: str | None) -> bytes | None:
    if tag is not None and (not isinstance(tag, str) or "\0" in tag):
        raise RestowError(f"restow: a tag is a string with no NUL in it, not {tag!r}")
    return None if tag is None else tag.encode()


def _check(status: int) -> None:
    """Raises the error that the program would get from a request, if there is no room."""
    if status == OUT_OF_MEMORY:
        raise getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)(str(last_error()))
    check(status)


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Tags all that this thread allocates in the block, so that it can sleep and wake by itself."""
    before = library().restow_get_tag()
    library().restow_set_tag(_encoded(name))
    try:
        yield
    finally:
        library().restow_set_tag(before)


def sleep(tag: str | None = None, *, discard: bool = False) -> None:
    """Gives back the device memory of the tensors with a tag, or of all tensors.

    Their addresses, and the CUDA graphs that use them, are good again after :func:`wake`. With
    overflow on, using one wakes it. Otherwise using one may end in a CUDA error.

    Args:
        tag: A name that was given to :func:`tag`.
        discard: Whether to drop their contents, rather than keep them in host memory.

    Raises:
        torch.OutOfMemoryError: If the host has no room. The tensors are then awake.
    """
    if not _is_installed:
        raise RestowError(
            "restow: only its own memory can sleep. Call restow.torch.install() before the program "
            "first uses the GPU, or run the script with `python -m restow`."
        )
    _check(library().restow_sleep(_ALL_DEVICES, _encoded(tag), discard))


def wake(tag: str | None = None) -> None:
    """Brings back the tensors with a tag, or all tensors. With overflow on, as many as fit.

    Memory that has no tag, such as cuBLAS's workspace, comes back with any tag.

    Raises:
        torch.OutOfMemoryError: If the device has no room. Nothing is lost, so it can be repeated.
    """
    _check(library().restow_wake(_ALL_DEVICES, _encoded(tag)))


def release_host_copies() -> None:
    """Gives back the host's copies of tensors that are on the device.

    They are kept so that a tensor that has not changed need not be copied when it next leaves.
    """
    check(library().restow_release_host_copies(_ALL_DEVICES))
