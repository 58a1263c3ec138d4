"""restow beside PyTorch's three allocators, on a GPU with 40 GiB or more.

Only restow and the default are timed, and they take turns. The other two run first, side by side.
With the argument `batch`, it finds the largest batch that each trains under one cap instead.
"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

MODELS = [
    "bert_changing_lengths",
    "llama_lora",
    "llama_generation",
    "resnet_changing_sizes",
    "timm_model_swapping",
]
SETTINGS = {
    "default": "",
    "restow": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
WARM_RUNS = 10


class Worker:
    """One workload on one allocator, in a process of its own."""

    def __init__(self, workload: str, allocator: str) -> None:
        launcher = ["-m", "restow"] if allocator == "restow" else []
        self.name = f"{workload} {allocator}"
        self.runs: list[dict[str, float]] = []
        self.process = subprocess.Popen(
            [sys.executable, *launcher, str(Path(__file__).with_name("workloads.py")), workload],
            env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": SETTINGS[allocator]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, command: str) -> None:
        print(command, file=self.process.stdin, flush=True)

    def answer(self) -> dict[str, float]:
        return json.loads(self.process.stdout.readline())


def start(workloads: list[str]) -> dict[tuple[str, str], Worker]:
    """Returns once every process has imported all that it needs."""
    workers = {(name, it): Worker(name, it) for name in workloads for it in SETTINGS}
    for worker in workers.values():
        worker.answer()
    return workers


def run_side_by_side(workers: list[Worker]) -> None:
    for worker in workers:
        worker.ask("run")
    for worker in workers:
        worker.runs.append(worker.answer())
        print(worker.name, worker.runs[-1], file=sys.stderr)


def run_in_turns(groups: list[list[Worker]]) -> None:
    for group in groups * (1 + WARM_RUNS):
        run_side_by_side(group)
    for worker in itertools.chain(*groups):
        worker.ask("free")
        worker.answer()


def compare_batches() -> None:
    workers = start(["largest_batch"])
    run_side_by_side(list(workers.values()))
    for (_, allocator), worker in workers.items():
        print(allocator, worker.runs[0]["batch"])


def compare_peaks_and_times() -> None:
    timed = [*MODELS, "small_kernels"]
    workers = start(timed)
    for allocator in ("expandable", "async"):
        run_in_turns([[workers[model, allocator] for model in MODELS]])
    for name in timed:
        run_in_turns([[workers[name, allocator]] for allocator in ("default", "restow")])

    print("| peak held over peak live |", " | ".join(SETTINGS), "|")
    for model in MODELS:
        live = workers[model, "default"].runs[-1]["live"]
        peaks = (workers[model, allocator].runs[-1]["reserved"] / live for allocator in SETTINGS)
        print(f"| {model} |", " | ".join(f"{peak:.3f}" for peak in peaks), "|")
    print("\n| seconds | first run: default | restow | warm: restow over default |")
    for name in timed:
        default, ours = (
            [run["seconds"] for run in workers[name, allocator].runs]
            for allocator in ("default", "restow")
        )
        warm = sum(ours[1:]) / sum(default[1:])
        print(f"| {name} | {default[0]:.2f} | {ours[0]:.2f} | {warm:.3f} |")


if __name__ == "__main__":
    compare_batches() if sys.argv[1:] == ["batch"] else compare_peaks_and_times()
