"""These tests need a GPU, and fail without one."""

import gc
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from tensors import EVICTS_ALL

import restow.torch

sys.path.insert(0, str(Path(__file__).parents[1]))
restow.torch.install(overflow=EVICTS_ALL)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if EVICTS_ALL and item.get_closest_marker("figures"):
        pytest.skip("evicting everything changes what is reserved, and what waits")


@pytest.fixture(autouse=True)
def clean_device() -> Iterator[None]:
    gc.collect()
    torch.cuda.init()
    torch.cuda.empty_cache()
    yield
    torch.cuda.synchronize()
    torch.cuda.set_per_process_memory_fraction(1.0)
