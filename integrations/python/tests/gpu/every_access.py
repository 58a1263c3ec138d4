"""Runs cases on PyTorch's allocator and then on restow under RESTOW_EVICT_ALL, and compares them.

In that mode each launch evicts all that it does not name, so an access that restow misses faults.
A fault ends a worker's CUDA context, so a new worker then takes over at the next case. Only workers
import the cases: that may start the driver, which a process that is forked later cannot use.

A suite is a module with:
- `NAMES`, its cases; `SAMPLES`, the most samples of one; and `SECONDS`, the longest one may take;
- `samples_of(name, count)`, which gives pairs of inputs and the results without restow;
- `results_of(name, inputs)`, a list of tensors on the host;
- `may_round_differently(name)`, which is true of cases that add with atomics.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import os
import re
import signal
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from ctypes import c_int
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from types import ModuleType

import torch

import restow
import restow.torch

FORKS = multiprocessing.get_context("fork")
SUITES = ("operator_samples", "whole_programs")
# Processes share a GPU by time slices, and under restow each launch waits for several copies. So
# more workers on restow only make each wait longer. The others mostly load and compile kernels.
WORKERS_WITHOUT_RESTOW = 4
WORKERS_ON_RESTOW = 4
PASSES = ("same", "close")
REPORT_SECONDS = 10


@dataclass(frozen=True)
class Case:
    name: str
    sample: int = 0


@dataclass(frozen=True)
class Run:
    """One suite's run. Workers pass samples and verdicts to each other through `folder`."""

    suite_name: str
    folder: Path
    only: str
    samples: int
    deadline: float

    @property
    def suite(self) -> ModuleType:
        return importlib.import_module(self.suite_name)

    def publish_cases(self) -> None:
        """Every case's first sample comes before any second one, in case the time runs out."""
        names = [name for name in self.suite.NAMES if re.search(self.only, name)]
        samples = range(min(self.samples, self.suite.SAMPLES))
        save(self.folder / self.suite_name, [(name, it) for it in samples for name in names])

    def cases(self, on_restow: bool) -> list[Case]:
        """What a worker has published. Without restow, all samples of a case are made at once."""
        cases = [Case(*pair) for pair in torch.load(self.folder / self.suite_name)]
        return [case for case in cases if on_restow or case.sample == 0]

    def path_of(self, case: Case) -> Path:
        return self.folder / f"{self.suite_name}.{case.name}.pt"

    def note(self, case: Case, verdict: str, why: str = "", fetched: int = 0) -> None:
        line = {"suite": self.suite_name, "name": case.name, "sample": case.sample}
        line |= {"verdict": verdict, "why": why, "fetched": fetched}
        with (self.folder / "verdicts.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        if verdict not in (*PASSES, "not run"):
            print(f"{case.name}, sample {case.sample}: {verdict}. {why}", flush=True)

    def start_alarm(self) -> None:
        signal.alarm(max(1, min(self.suite.SECONDS, math.ceil(self.deadline - time.time()))))


def save(path: Path, values: list[object]) -> None:
    """Other processes find either no file or a whole one."""
    unfinished = path.with_name(f"unfinished.{os.getpid()}")
    torch.save(values, unfinished)
    unfinished.rename(path)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)


def compare(found: list[torch.Tensor], expected: list[torch.Tensor | None]) -> tuple[str, str]:
    """A verdict and its reason. A result is expected to be `None` if PyTorch does not define it."""
    pairs = [pair for pair in zip(found, expected, strict=True) if pair[1] is not None]
    if all(a.shape == b.shape and torch.equal(bits(a), bits(b)) for a, b in pairs):
        return "same", ""
    try:
        torch.testing.assert_close(*zip(*pairs, strict=True), rtol=1e-4, atol=1e-5, equal_nan=True)
    except AssertionError as error:
        return "differs", " ".join(str(error).split())[:300]
    return "close", ""


def record(run: Run, case: Case) -> None:
    """Saves a case's samples with what they give without restow."""
    run.start_alarm()
    try:
        save(run.path_of(case), run.suite.samples_of(case.name, run.samples))
    except Exception as error:
        give_up_recording(run, case, first_line(error))
        # After a fault this raises again, which ends the worker.
        torch.cuda.synchronize()


def give_up_recording(run: Run, case: Case, why: str) -> None:
    if not run.path_of(case).exists():
        run.note(case, "fails without restow", why)
        save(run.path_of(case), [])


def check(run: Run, case: Case) -> None:
    """Runs one saved sample on restow."""
    while not run.path_of(case).exists():
        if time.time() > run.deadline:
            return run.note(case, "not run")
        time.sleep(0.01)
    run.start_alarm()
    samples = torch.load(run.path_of(case), weights_only=False)
    if case.sample >= len(samples):
        return
    (inputs, expected), before = samples[case.sample], restow.statistics().fetched_bytes
    try:
        verdict, why = compare(run.suite.results_of(case.name, inputs), expected)
    except Exception as error:
        verdict, why = "raises", first_line(error)
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        run.note(case, "faults", first_line(error))
        os._exit(0)
    if verdict == "close" and not run.suite.may_round_differently(case.name):
        verdict, why = "differs", "The results are close, and should have the same bits."
    run.note(case, verdict, why, restow.statistics().fetched_bytes - before)


def start(target: Callable[..., None], *arguments: object) -> multiprocessing.Process:
    process = FORKS.Process(target=target, args=arguments)
    process.start()
    return process


def work(run: Run, on_restow: bool, taken: Synchronized, current: c_int) -> None:
    """Takes cases until none is left. `taken` counts those that any worker has begun."""
    if on_restow:
        os.environ["RESTOW_EVICT_ALL"] = "1"
        restow.torch.install(overflow="4G")
    run.publish_cases()
    torch.cuda.init()
    cases = run.cases(on_restow)
    while time.time() < run.deadline:
        with taken.get_lock():
            current.value, taken.value = taken.value, taken.value + 1
        if current.value >= len(cases):
            break
        (check if on_restow else record)(run, cases[current.value])
        signal.alarm(0)
    os._exit(0)


def keep_a_worker_going(run: Run, on_restow: bool, taken: Synchronized) -> None:
    """Starts a new worker whenever the last one has died, and notes the case that it died in."""
    while time.time() < run.deadline:
        current = FORKS.RawValue(c_int, -1)
        worker = start(work, run, on_restow, taken, current)
        worker.join()
        if worker.exitcode != 0 and current.value < 0:
            raise SystemExit("a worker could not start")
        cases = run.cases(on_restow)
        if worker.exitcode != 0:
            case, timed_out = cases[current.value], worker.exitcode == -signal.SIGALRM
            why = "It took too long." if timed_out else f"Its process ended with {worker.exitcode}."
            if timed_out and time.time() >= run.deadline:
                run.note(case, "not run")
            elif on_restow:
                run.note(case, "dies", why)
            else:
                give_up_recording(run, case, why)
        if taken.value >= len(cases):
            break


def run_suite(name: str, options: argparse.Namespace, deadline: float) -> None:
    run = Run(name, options.folder, options.only, options.samples, deadline)
    recorded, checked = FORKS.Value(c_int), FORKS.Value(c_int)
    sides = [(False, recorded)] * WORKERS_WITHOUT_RESTOW + [(True, checked)] * options.workers
    for keeper in [start(keep_a_worker_going, run, *side) for side in sides]:
        keeper.join()
    for case in run.cases(on_restow=True)[checked.value :]:
        run.note(case, "not run")


def read_verdicts(folder: Path, suite: str) -> list[dict[str, str | int]]:
    lines = map(json.loads, (folder / "verdicts.jsonl").read_text().split("\n")[:-1])
    return [line for line in lines if line["suite"] == suite]


def summary(folder: Path, suite: str) -> str:
    verdicts = read_verdicts(folder, suite)
    passed = [line["name"] for line in verdicts if line["verdict"] in PASSES]
    counts = dict(Counter(line["verdict"] for line in verdicts))
    fetched = sum(line["fetched"] for line in verdicts) / 2**30
    return (
        f"{suite}: {len(passed)} samples of {len(set(passed))} cases passed, "
        f"and fetched {fetched:.1f} GiB. {counts}"
    )


def main(options: argparse.Namespace) -> None:
    began = time.time()
    (options.folder / "verdicts.jsonl").touch()
    # Both sides load the same compiled kernels, and the second side need not compile them.
    for cache in ("PYTORCH_KERNEL_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[cache] = str(options.folder)
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:2"}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    running = [start(run_suite, it, options, began + options.seconds) for it in options.suites]
    for process in running:
        while process.is_alive():
            process.join(REPORT_SECONDS)
            for suite in options.suites:
                print(f"{time.time() - began:3.0f} s, {summary(options.folder, suite)}", flush=True)
    for suite in options.suites:
        names = {}
        for line in read_verdicts(options.folder, suite):
            names.setdefault(line["verdict"], set()).add(line["name"])
        for verdict in names.keys() - {"same", "not run"}:
            print(f"{suite}, {verdict}:", *sorted(names[verdict]))
        print(summary(options.folder, suite), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--only", default="", help="a pattern that the cases' names must contain")
    parser.add_argument("--samples", type=int, default=3, help="the most for each operator")
    parser.add_argument("--workers", type=int, default=WORKERS_ON_RESTOW, help="for each suite")
    parser.add_argument("--seconds", type=float, default=900, help="when to stop")
    with tempfile.TemporaryDirectory() as scratch:
        parser.add_argument("--folder", type=Path, default=Path(scratch), help="an empty folder")
        main(parser.parse_args())
