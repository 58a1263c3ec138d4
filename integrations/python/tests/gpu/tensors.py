"""What the tests in one process share."""

import os

import torch
from torch import Tensor, cuda

# With this variable set, the tests run while each launch evicts all that it does not name.
EVICTS_ALL = "RESTOW_EVICT_ALL" in os.environ
MIB = 1 << 20
# About a tenth of a second.
LONG_KERNEL = 200_000_000


def block(mib: int, value: int = 0) -> Tensor:
    return torch.full((mib * MIB,), value, dtype=torch.uint8, device="cuda")


def leave_room(mib: int) -> None:
    total = cuda.mem_get_info()[1]
    cuda.set_per_process_memory_fraction((cuda.memory_reserved() + mib * MIB + 4096) / total)
