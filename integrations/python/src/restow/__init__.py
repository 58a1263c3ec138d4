"""A CUDA allocator for PyTorch and CuPy that holds little more than is live.

Run ``python -m restow train.py``, or call :func:`restow.torch.install` or
:func:`restow.cupy.install` before the program first uses the GPU.
"""

from ._library import RestowError, Statistics, keep, statistics
from ._sleep import release_host_copies, sleep, tag, wake

__all__ = [
    "RestowError",
    "Statistics",
    "keep",
    "release_host_copies",
    "sleep",
    "statistics",
    "tag",
    "wake",
]
