"""These tests need a GPU, and fail without one."""

import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

import restow.torch

sys.path.insert(0, str(Path(__file__).parents[1]))
# With this variable set, the tests run while each launch evicts all that it does not name.
restow.torch.install(overflow="RESTOW_EVICT_ALL" in os.environ)


@pytest.fixture(autouse=True)
def clean_device() -> Iterator[None]:
    gc.collect()
    torch.cuda.init()
    torch.cuda.empty_cache()
    yield
    torch.cuda.synchronize()
    torch.cuda.set_per_process_memory_fraction(1.0)
