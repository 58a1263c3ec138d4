"""restow as PyTorch's CUDA allocator."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType

from . import _allocator_settings, _glue, _sleep
from ._library import RestowError, say
from ._settings import FilePath, Settings, Size

__all__ = ["install"]

# `RESTOW_TICKET_START` in restow.h.
_TICKET_START = b"restow "
_DEFAULTS = Settings.of(None, 0, None)

_installed: Settings | None = None


def install(
    *, budget: Size | None = None, overflow: Size = 0, journal: FilePath | None = None
) -> None:
    """Makes restow PyTorch's CUDA allocator. Call it before the program first uses the GPU.

    Args:
        budget: The most to hold on each device: bytes, or as in ``"20G"`` or ``"80%"``.
        overflow: How much each device may page to host memory when it is full, rather than fail.
            ``True`` is what the machine can spare.
        journal: A file to record in, for ``restow map``. Device N but 0 adds ``.N`` to the name.

    Raises:
        RestowError: If it is too late, or restow cannot work with this PyTorch.
    """
    install_with(Settings.of(budget, overflow, journal))


def install_with(settings: Settings) -> None:
    if _installed is None:
        _allocator_settings.prepare()
    # If the variable RESTOW is set, this import is what installs.
    import torch

    if _installed is not None and settings in (_installed, _DEFAULTS):
        return
    if _installed not in (None, _DEFAULTS):
        raise RestowError("restow: it is installed already, with other settings: give them once")
    if torch.cuda.is_initialized():
        raise RestowError(
            "restow: PyTorch has already started CUDA. Call restow.torch.install() earlier, or run "
            "the script with `python -m restow`."
        )
    _configure(torch, settings)


def _configure(torch: ModuleType, settings: Settings) -> None:
    global _installed
    glue = _glue.load("allocator", torch)
    glue.restow_torch_install.restype = ctypes.c_bool
    if not glue.restow_torch_install(
        ctypes.c_uint64(settings.budget),
        ctypes.c_double(settings.share),
        ctypes.c_uint64(settings.overflow),
        os.fsencode(settings.journal or ""),
        ctypes.pythonapi["Py_IsFinalizing" if sys.version_info >= (3, 13) else "_Py_IsFinalizing"],
    ):
        raise RestowError(
            "restow: PyTorch has another allocator already. Do not call change_current_allocator."
        )
    if _installed is None:
        _allocator_settings.follow(torch, glue.restow_torch_allow_virtual_memory)
        torch.UntypedStorage._share_cuda_ = _marking_tickets(torch.UntypedStorage._share_cuda_)
    if settings.overflow > 0:
        _glue.load("operations", torch).restow_torch_report_operations()
    settings.finish_at_exit()
    _sleep.note_installed()
    _installed = settings


class _Ticket(bytes):
    """The handle of a shared tensor. Only restow can open it, so unpickling it installs restow."""

    def __reduce__(self) -> tuple[Callable[[bytes], bytes], tuple[bytes]]:
        return _receive, (bytes(self),)


def _marking_tickets(share: Callable[[object], tuple[object, ...]]) -> Callable[[object], object]:
    @functools.wraps(share)
    def share_and_mark(storage: object) -> tuple[object, ...]:
        device, handle, *rest = share(storage)
        is_ticket = isinstance(handle, bytes) and handle.startswith(_TICKET_START)
        return device, _Ticket(handle) if is_ticket else handle, *rest  # type: ignore[call-overload]

    return share_and_mark


def _receive(ticket: bytes) -> bytes:
    import torch

    if _installed is None:
        say(f"process {os.getpid()} received a tensor from restow, and now allocates with it too")
        _allocator_settings.prepare()
        _configure(torch, _DEFAULTS)
    return ticket
