"""restow as PyTorch's CUDA allocator."""

import ctypes
import os
from pathlib import Path

from . import _glue
from ._library import RestowError
from ._settings import FilePath, Settings, Size

__all__ = ["install"]

_installed: Settings | None = None


def install(
    *, budget: Size | None = None, overflow: Size = 0, journal: FilePath | None = None
) -> None:
    """Makes restow PyTorch's CUDA allocator. Call it before the program first uses the GPU.

    Args:
        budget: The most to hold on each device, in bytes or as in ``"20GiB"``.
        overflow: How much host memory each device may use when it is full, rather than fail.
        journal: A file to record in, for ``restow map``. Device N but 0 adds ``.N`` to the name.

    Raises:
        RestowError: If it is too late, or restow cannot work with this PyTorch.
    """
    global _installed
    settings = Settings.of(budget, overflow, journal)
    # Under `python -m restow`, this import is what installs.
    import torch

    if _installed is not None:
        if settings in (_installed, Settings.of(None, 0, None)):
            return
        raise RestowError("restow: it is installed already, with other settings: give them once")
    if torch.cuda.is_initialized():
        raise RestowError(
            "restow: PyTorch has already started CUDA with its own allocator. Call "
            "restow.torch.install() earlier, or run the script with `python -m restow`."
        )
    glue = ctypes.CDLL(str(_glue.build(Path(torch.__file__).parent, torch.__version__)))
    glue.restow_torch_install.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_char_p]
    glue.restow_torch_install.restype = ctypes.c_char_p
    path = os.fsencode(settings.journal or "")
    if refusal := glue.restow_torch_install(settings.budget, settings.overflow, path):
        raise RestowError(refusal.decode())
    settings.finish_journals_at_exit()
    _installed = settings
