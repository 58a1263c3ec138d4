"""Measures each step of a job: its time, its memory, its traffic, and a digest of its result."""

import gc
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch

import restow

Step = dict[str, Any]


def digest(result: torch.Tensor) -> str:
    result = result.detach().contiguous().cpu().flatten()
    if not result.isfinite().all():
        raise ValueError("the result is not finite, so equal bits would prove nothing")
    return hashlib.sha256(result.view(torch.uint8).numpy()).hexdigest()[:12]


@dataclass
class Meter:
    """Sends the figures of each step to `report` as the step ends. Sizes are in bytes.

    Each step starts as the last one ends, since any pause would be free time for fetching. So
    results should be small: taking their digest is part of the step.
    """

    steps: int
    report: Callable[[Step], None]

    def start(self) -> None:
        # A collection that walks all that has been imported would stall a step.
        gc.collect()
        gc.freeze()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.last_statistics, self.last_time = restow.statistics(), time.perf_counter()

    def end_step(self, result: torch.Tensor) -> None:
        step = {"digest": digest(result)}
        now, statistics = time.perf_counter(), restow.statistics()
        memory = torch.cuda.memory_stats_as_nested_dict()
        torch.cuda.reset_peak_memory_stats()
        step |= {
            "ms": (now - self.last_time) * 1000,
            "peak_live": memory["allocated_bytes"]["all"]["peak"],
            "peak_reserved": memory["reserved_bytes"]["all"]["peak"],
            "before": vars(self.last_statistics),
            "after": vars(statistics),
        }
        self.last_statistics, self.last_time = statistics, now
        self.report(step)

    def repeat(self, step: Callable[[], torch.Tensor]) -> None:
        self.start()
        for _ in range(self.steps):
            self.end_step(step())

    def time_alone(self, name: str, call: Callable[[], torch.Tensor | None]) -> None:
        """Times one call on an idle device, and notes the memory that is in use afterwards."""
        self.start()
        result = call()
        torch.cuda.synchronize()
        step = {"name": name, "ms": (time.perf_counter() - self.last_time) * 1000}
        free, capacity = torch.cuda.mem_get_info()
        step |= {"on_device": capacity - free, "on_host": psutil.Process().memory_info().rss}
        step |= {"after": vars(restow.statistics())}
        self.report(step | {"digest": None if result is None else digest(result)})
