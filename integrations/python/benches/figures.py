"""Works out the figures of `paging.py`'s runs from their steps, and writes them as table rows."""

from statistics import mean
from typing import Any

Run = dict[str, Any]
Figures = dict[str, Any]
GIB = 2**30
# A step is at full speed if it takes at most this many times as long as the warm steps do.
FULL_SPEED = 1.05
# The steps of these jobs differ in their work, so each is compared with its unlimited twin.
CHANGING_JOBS = ("trainer",)

PAGING_COLUMNS = {
    "budget, GiB": lambda it: it["budget"] and f"{it['budget'] / GIB:.2f}",
    "reserved": lambda it: f"{it['reserved'] / GIB:.2f}",
    "ms": lambda it: f"{it['ms']:.1f}",
    "over no limit": lambda it: f"{it['ms'] / it['unlimited_ms']:.3f}",
    "missing bytes on the link, ms": lambda it: f"{it['missing_ms']:.1f}",
    "GiB out, in, crossed": lambda it: ", ".join(f"{size / GIB:.2f}" for size in it["traffic"]),
    "over the longer of no limit and traffic": lambda it: f"{it['over_longer']:.3f}",
    "full speed at step": lambda it: it["full_speed_at"],
    "same bits": lambda it: "yes" if it["is_same"] else "NO",
    "first steps, ms": lambda it: " ".join(f"{ms:.0f}" for ms in it["first_ms"]),
}
SLEEP_COLUMNS = {
    **{
        f"each {name}, ms": lambda it, name=name: " ".join(f"{ms:.1f}" for ms in it[name])
        for name in ("sleep", "wake", "replay")
    },
    "given back, GiB": lambda it: f"{it['given_back'] / GIB:.2f}",
    "restow still holds": lambda it: f"{it['restow_holds'] / GIB:.3f}",
    "more on the host": lambda it: f"{it['on_host'] / GIB:.2f}",
    "same bits": PAGING_COLUMNS["same bits"],
}


def peak_of(unlimited: Run) -> int:
    """The first step is left out, since it may compile and tune kernels."""
    return max(step["peak_live"] for step in unlimited["steps"][1:])


def traffic_of(steps: list[dict[str, Any]]) -> list[float]:
    """A step's mean bytes out and in, by their unpacked sizes, and the bytes that crossed."""
    before, after = steps[0]["before"], steps[-1]["after"]
    names = ("spilled_bytes", "fetched_bytes", "crossed_bytes")
    return [(after[name] - before[name]) / len(steps) for name in names]


def paging_figures(run: Run, unlimited: Run, link: dict[str, float]) -> Figures:
    """The later half of the steps are the warm ones. The link's speeds are in bytes a second."""
    steps, twins = run["steps"], unlimited["steps"]
    warm = steps[len(steps) // 2 :]
    ms = mean(step["ms"] for step in warm)
    unlimited_ms = mean(step["ms"] for step in twins[len(twins) // 2 :])
    reserved = max(step["peak_reserved"] for step in warm)
    peak = peak_of(run if run["job"] == "oversized" else unlimited)
    spilled, fetched, crossed = traffic = traffic_of(warm)
    packed_share = crossed / (spilled + fetched) if crossed else 1
    traffic_ms = 1000 * packed_share * max(spilled / link["out"], fetched / link["in"])
    paces = [step["ms"] / ms for step in steps]
    if run["job"] in CHANGING_JOBS:
        slowdowns = [a["ms"] / b["ms"] for a, b in zip(steps, twins, strict=True)]
        paces = [paces[0], *(slowdown * unlimited_ms / ms for slowdown in slowdowns[1:])]
    return {
        "budget": run["budget"],
        "peak": peak,
        "reserved": reserved,
        "ms": ms,
        "unlimited_ms": unlimited_ms,
        "missing_ms": 1000 * max(0, peak - reserved) / link["in"],
        "traffic": traffic,
        "over_longer": ms / max(unlimited_ms, traffic_ms),
        "full_speed_at": 1 + next(index for index, pace in enumerate(paces) if pace <= FULL_SPEED),
        "is_same": all(a["digest"] == b["digest"] for a, b in zip(steps, twins, strict=False)),
        "first_ms": [step["ms"] for step in steps[:8]],
    }


def sleep_figures(run: Run) -> Figures:
    steps = {name: [] for name in ("sleep", "wake", "replay")}
    for step in run["steps"]:
        steps[step["name"]].append(step)
    awake, asleep = steps["replay"][0], steps["sleep"][0]
    return {name: [step["ms"] for step in steps[name]] for name in steps} | {
        "given_back": awake["on_device"] - asleep["on_device"],
        "restow_holds": asleep["after"]["reserved_bytes"],
        "on_host": asleep["on_host"] - awake["on_host"],
        "is_same": all(step["digest"] == awake["digest"] for step in steps["replay"]),
    }


def heading(job: str) -> str:
    names = ["case", *(SLEEP_COLUMNS if job == "sleep" else PAGING_COLUMNS), "run, s"]
    return f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|"


def row(run: Run) -> str:
    if "error" in run:
        times = " ".join(f"{step['ms']:.0f}" for step in run["steps"])
        cells = [f"FAILED after steps of [{times}] ms: {run['error']}"]
    else:
        columns = SLEEP_COLUMNS if run["job"] == "sleep" else PAGING_COLUMNS
        cells = [str(cell(run["figures"]) or "") for cell in columns.values()]
    return f"| {run['case']} | {' | '.join(cells)} | {run['seconds']:.1f} |"
