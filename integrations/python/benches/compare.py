"""restow beside PyTorch's three allocators, on a GPU with 40 GiB or more.

Only restow and the default are timed, and they take turns. The other two run first, side by side.
With the argument `batch`, it finds the largest batch that each trains under one cap instead.
With the names of workloads, it times only those, for longer and beside a second process of the
default's, which shows the noise.
With the argument `paging`, it runs programs in less memory than they need: see `paging --help`.
"""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterable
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
LONGER_WARM_RUNS = 30


class Worker:
    """One workload on one allocator, in a process of its own."""

    def __init__(self, workload: str, allocator: str) -> None:
        launcher = ["-m", "restow"] if allocator == "restow" else []
        self.name = f"{workload} {allocator}"
        self.runs: list[dict[str, float]] = []
        self.process = subprocess.Popen(
            [sys.executable, *launcher, str(Path(__file__).with_name("workloads.py")), workload],
            env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": SETTINGS.get(allocator, "")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, command: str) -> None:
        print(command, file=self.process.stdin, flush=True)

    def answer(self) -> dict[str, float]:
        return json.loads(self.process.stdout.readline())


def start(
    workloads: list[str], allocators: Iterable[str] = SETTINGS
) -> dict[tuple[str, str], Worker]:
    """Returns once every process has imported all that it needs."""
    workers = {(name, it): Worker(name, it) for name in workloads for it in allocators}
    for worker in workers.values():
        worker.answer()
    return workers


def run_side_by_side(workers: list[Worker]) -> None:
    for worker in workers:
        worker.ask("run")
    for worker in workers:
        worker.runs.append(worker.answer())
        print(worker.name, worker.runs[-1], file=sys.stderr)


def run_in_turns(groups: list[list[Worker]], warm_runs: int = WARM_RUNS) -> None:
    for group in groups * (1 + warm_runs):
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


def compare_times(workloads: list[str]) -> None:
    allocators = ["default", "restow", "default again"]
    workers = start(workloads, allocators)
    print("| | first run, s | warm run, s | of the default's | peak held, MiB |")
    for name in workloads:
        run_in_turns([[workers[name, allocator]] for allocator in allocators], LONGER_WARM_RUNS)
        default = sum(run["seconds"] for run in workers[name, "default"].runs[1:])
        for allocator in allocators:
            first, *warm = workers[name, allocator].runs
            seconds, held = sum(run["seconds"] for run in warm), warm[-1]["reserved"] / 2**20
            times = f"{first['seconds']:.3f} | {seconds / len(warm):.3f} | {seconds / default:.3f}"
            print(f"| {name}, {allocator} | {times} | {held:.0f} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            compare_peaks_and_times()
        case ["batch"]:
            compare_batches()
        case ["paging", *arguments]:
            import paging

            paging.main(arguments)
        case workloads:
            compare_times(workloads)
