"""A CUDA allocator for PyTorch and CuPy that holds little more than is live.

Run ``python -m restow train.py``, or call :func:`restow.torch.install` or
:func:`restow.cupy.install` before the program first uses the GPU.
"""

from ._library import RestowError, Statistics, keep, statistics

__all__ = ["RestowError", "Statistics", "keep", "statistics"]
