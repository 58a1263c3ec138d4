"""Unchanged programs in less memory than they need, beside the tools that change the program.

A case is JOB:CONTENDER or JOB:CONTENDER:BUDGET. A budget is a size, such as 3.8G, or a share of the
job's peak with no limit, such as 50%. restow with no budget has overflow on and the whole device.
Each case runs in a forked process, after its job has run once with no limit.
"""

# ruff: noqa: E402
import argparse
import gc
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# transformers imports torchao if it can, and that starts CUDA, which no forked process could use.
sys.modules["torchao"] = None

import figures
import jobs
import torch
import transformers
from contenders import CONTENDERS
from figures import Run
from meter import Meter

from restow._settings import parse_size

CASES = {
    "denoise": [
        *["restow:50%", "restow:40%", "restow"],
        *["flextensor-2-halves", "flextensor-2-layers", "diffusers", "diffusers-record-stream"],
    ],
    "decode": [
        *["restow:50%", "restow:65%", "restow:80%", "restow"],
        *["flextensor:50%", "flextensor-2-halves:50%", "flextensor-2-layers:80%", "accelerate:50%"],
    ],
    # 8.38 GiB is what torchao reserves.
    "finetune": ["restow:50%", "restow:8.38G", "torchao"],
    "small_kernels": ["restow"],
    "random_bytes": ["restow:50%", "restow-unpacked:50%"],
    "generate": ["restow:50%"],
    "trainer": ["restow:50%"],
    "experts": ["restow:50%"],
    "pipeline": ["restow:50%", "diffusers-record-stream"],
    "compiled": ["restow:50%"],
    "oversized": ["restow"],
    "sleep": ["restow", "torch_memory_saver"],
}
CASE = re.compile(rf"({'|'.join(CASES)}):({'|'.join(CONTENDERS)})(:\d+(\.\d+)?[%MG])?")
USUAL_STEPS = 8
STEPS = {"decode": 24, "random_bytes": 16, "oversized": 6, "sleep": 2}
Report = Callable[[dict[str, Any]], None]


def in_a_process(work: Callable[[Report], None], seconds: float) -> Run:
    """Collects the steps that `work` reports, and its error if it fails or runs out of time."""
    began, forks = time.time(), multiprocessing.get_context("fork")
    reader, writer = forks.Pipe(duplex=False)

    def work_and_end() -> None:
        try:
            work(writer.send)
            writer.send(None)
        except Exception as error:
            traceback.print_exc(limit=-4)
            writer.send(repr(error)[:300])
        # Python's own teardown takes seconds.
        os._exit(0)

    process, steps = forks.Process(target=work_and_end), []
    process.start()
    writer.close()
    try:
        while reader.poll(max(0, began + seconds - time.time())):
            if not isinstance(error := reader.recv(), dict):
                break
            steps.append(error)
        else:
            error = f"it took over {seconds} s"
            process.kill()
    except EOFError:
        process.join()
        error = f"its process ended with {process.exitcode}"
    process.join()
    return {"steps": steps, "seconds": time.time() - began} | ({"error": error} if error else {})


def measure_machine(report: Report) -> None:
    """Reports the card, and the link's bytes a second each way."""
    host = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    device, link = host.to("cuda"), {}
    for way, target, source in ("in", device, host), ("out", host, device):
        began = time.perf_counter()
        for _ in range(8):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        link[way] = 8 * host.nbytes / (time.perf_counter() - began)
    report({"card": torch.cuda.get_device_name(), "torch": str(torch.__version__), "link": link})


def steps_of(job: str, options: argparse.Namespace) -> int:
    return options.steps or STEPS.get(job, USUAL_STEPS)


def run_case(case: str, unlimited: Run | None, options: argparse.Namespace) -> Run:
    job, contender, *size = case.split(":")
    budget = None
    if size and size[0].endswith("%"):
        budget = int(figures.peak_of(unlimited) * float(size[0][:-1]) / 100)
    elif size:
        budget = parse_size(size[0])

    def work(report: Report) -> None:
        arguments = CONTENDERS[contender](job, budget)
        torch.manual_seed(1)
        getattr(jobs, job)(Meter(steps_of(job, options), report), **arguments)

    run = {"case": case, "job": job, "contender": contender, "budget": budget}
    return run | in_a_process(work, options.timeout)


def chosen_cases(options: argparse.Namespace) -> dict[str, list[str]]:
    """Each job's cases. A case that is written out need not be one of `CASES`."""
    usual = [f"{job}:{rest}" for job, rests in CASES.items() for rest in rests]

    def matching(word: str) -> list[str]:
        return [case for case in usual if fnmatch(case, word if ":" in word else f"{word}:*")]

    skipped, chosen = {case for word in options.skip for case in matching(word)}, {}
    for word in options.cases or ["*"]:
        cases = [word] if CASE.fullmatch(word) else matching(word)
        if not cases:
            raise SystemExit(f"{word} is no case. These are the usual ones: {' '.join(usual)}")
        for case in cases:
            job, contender, *_ = case.split(":")
            kind = "restow" if contender.startswith("restow") else "peers"
            is_wanted = not options.contenders or any(
                it == kind or contender.startswith(it) for it in options.contenders
            )
            if case not in skipped and (is_wanted or contender == "unlimited"):
                chosen.setdefault(job, []).append(case)
    return chosen


def reusable_runs(options: argparse.Namespace) -> dict[str, Run]:
    runs = [run for path in options.reuse for run in json.loads(path.read_text())["runs"]]
    return {
        run["job"]: run
        for run in runs
        if run["contender"] == "unlimited" and "error" not in run
        if len(run["steps"]) == steps_of(run["job"], options)
    }


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="compare.py paging", description=__doc__)
    option = parser.add_argument
    option("cases", nargs="*", help="jobs, cases or patterns such as '*:restow:50%%'; default: all")
    option("--skip", nargs="+", default=[], metavar="CASE", help="the same, to leave out")
    option(
        "--contenders", nargs="+", metavar="NAME", help=f"'peers', or of {', '.join(CONTENDERS)}"
    )
    option(
        "--reuse",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="take the unlimited runs from earlier results, unless JOB:unlimited is a case",
    )
    option("--json", type=Path, metavar="FILE", help="write all results here, after each case")
    option("--steps", type=int, choices=range(2, 1000), metavar="N", help="for every job")
    option("--timeout", type=float, default=60, metavar="SECONDS", help="for each case")
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    chosen, reusable = chosen_cases(options), reusable_runs(options)
    transformers.logging.set_verbosity_error()
    # Otherwise a forked process's first collection copies all that has been imported.
    gc.freeze()
    measured = in_a_process(measure_machine, options.timeout)
    if "error" in measured:
        raise SystemExit(f"cannot use the GPU: {measured['error']}")
    machine, runs, heading = measured["steps"][0], [], None
    speeds = " and ".join(f"{speed / 1e9:.1f} GB/s {way}" for way, speed in machine["link"].items())
    print(f"{machine['card']}, PyTorch {machine['torch']}. The link carries {speeds}.", flush=True)

    def add(run: Run, unlimited: Run | None) -> Run:
        if "error" not in run and run["job"] == "sleep":
            run["figures"] = figures.sleep_figures(run)
        elif "error" not in run:
            run["figures"] = figures.paging_figures(run, unlimited or run, machine["link"])
        runs.append({"card": machine["card"]} | run)
        print(figures.row(run), flush=True)
        if options.json:
            options.json.write_text(json.dumps(machine | {"runs": runs}))
        return run

    for job, cases in chosen.items():
        if heading != figures.heading(job):
            print(heading := figures.heading(job), flush=True)
        unlimited, first = None, f"{job}:unlimited"
        if job in reusable and first not in cases:
            unlimited = add(reusable[job] | {"case": f"{first}, reused", "seconds": 0}, None)
        elif job != "sleep" and "error" in (unlimited := add(run_case(first, None, options), None)):
            continue
        for case in cases:
            if case != first:
                add(run_case(case, unlimited, options), unlimited)
    if any("error" in run for run in runs):
        raise SystemExit(1)
