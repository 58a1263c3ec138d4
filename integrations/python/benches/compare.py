"""restow beside PyTorch's three allocators, on a GPU with 40 GiB or more.

Only restow and the default are timed, one process at a time. The other two run first, side by side.
With the argument `batch`, it finds the largest batch that each trains under one cap instead.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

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
WARM_RUNS = 3

Job = tuple[str, str]


def start(workload: str, allocator: str) -> subprocess.Popen[str]:
    launcher = ["-m", "restow"] if allocator == "restow" else []
    return subprocess.Popen(
        [sys.executable, *launcher, str(Path(__file__).with_name("workloads.py")), workload],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": SETTINGS[allocator]},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def run(groups: list[list[Job]]) -> dict[Job, Any]:
    """Runs one group at a time. Every process has imported all that it needs before any begins."""
    processes, results = {job: start(*job) for group in groups for job in group}, {}
    for process in processes.values():
        process.stdout.readline()
    for group in groups:
        for job in group:
            print(WARM_RUNS, file=processes[job].stdin, flush=True)
        for job in group:
            output = processes[job].stdout.readline()
            print(*job, output.strip(), file=sys.stderr)
            results[job] = json.loads(output)
    for process in processes.values():
        process.stdin.close()
    return results


def compare_batches() -> None:
    results = run([[("largest_batch", allocator) for allocator in SETTINGS]])
    for (_, allocator), result in results.items():
        print(allocator, result["batch"])


def compare_peaks_and_times() -> None:
    timed = [*MODELS, "small_kernels"]
    groups = [[(model, allocator) for model in MODELS] for allocator in ("expandable", "async")]
    groups += [[(name, allocator)] for name in timed for allocator in ("default", "restow")]
    results = run(groups)

    print("| peak held over peak live |", " | ".join(SETTINGS), "|")
    for model in MODELS:
        live = results[model, "default"]["live"]
        peaks = (results[model, allocator]["reserved"] / live for allocator in SETTINGS)
        print(f"| {model} |", " | ".join(f"{peak:.3f}" for peak in peaks), "|")
    print("\n| seconds | first run: default | restow | warm: restow over default |")
    for name in timed:
        default, ours = (results[name, allocator]["seconds"] for allocator in ("default", "restow"))
        warm = statistics.median(a / b for a, b in zip(ours[1:], default[1:], strict=True))
        print(f"| {name} | {default[0]:.2f} | {ours[0]:.2f} | {warm:.3f} |")


if __name__ == "__main__":
    compare_batches() if sys.argv[1:] == ["batch"] else compare_peaks_and_times()
