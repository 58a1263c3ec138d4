"""Draws step time against device memory, from the results of `compare.py paging --json`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from figures import GIB, Figures

TITLES = {
    "denoise": "16,384 tokens through the same weights",
    "decode": "One token at a time",
    "finetune": "Fine-tuning with AdamW",
}
# A contender belongs to the tool that its name starts with. Readers who are blind to colour can
# tell these colours apart.
STYLES = {
    "unlimited": {"label": "PyTorch with no limit", "color": "#000000", "marker": "*", "ms": 11},
    "restow": {"label": "restow, program unchanged", "color": "#0072b2", "marker": "o"},
    "flextensor": {"label": "FlexTensor", "color": "#009e73", "marker": "s"},
    "diffusers": {"label": "diffusers' group offloading", "color": "#e69f00", "marker": "^"},
    "accelerate": {"label": "accelerate", "color": "#cc79a7", "marker": "v"},
    "torchao": {"label": "torchao's offload (other results)", "color": "#d55e00", "marker": "D"},
}
BOUND = {"label": "the link's time for the missing bytes", "color": "#666666", "linestyle": "--"}


def draw_job(axes: plt.Axes, runs: list[tuple[str, Figures]], link_speed: float) -> None:
    for tool, style in STYLES.items():
        points = sorted((it["reserved"] / GIB, it["ms"]) for name, it in runs if name == tool)
        if points:
            axes.plot(*zip(*points, strict=True), ls="-" if tool == "restow" else "", **style)
    peak, least = runs[0][1]["peak"], 0.8 * min(it["reserved"] for _, it in runs)
    axes.plot([least / GIB, peak / GIB], [1000 * (peak - least) / link_speed, 0], **BOUND)
    axes.set(xlabel="device memory reserved, GiB", ylim=(0, axes.get_ylim()[1] * 1.1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")


def draw(results: list[dict], path: Path) -> None:
    """A later run of a case replaces an earlier one."""
    runs = [run for result in results for run in result["runs"] if "figures" in run]
    runs = {run["case"].removesuffix(", reused"): run for run in runs if run["job"] in TITLES}
    cards = {run["card"] for run in runs.values()}
    if len(cards) != 1:
        raise SystemExit(f"the chart needs runs of {', '.join(TITLES)} on one card, not {cards}")
    by_job = {job: [] for job in TITLES if f"{job}:unlimited" in runs}
    for run in runs.values():
        if run["contender"] != "restow-unpacked":
            by_job[run["job"]].append((run["contender"].split("-")[0], run["figures"]))

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "restow", "font.size": 10}
    plt.rcParams["font.family"] = "sans-serif"
    size, link_speed = (3.5 * len(by_job), 4.1), results[-1]["link"]["in"]
    figure, (panels,) = plt.subplots(
        1, len(by_job), figsize=size, squeeze=False, layout="constrained"
    )
    for axes, job in zip(panels, by_job, strict=True):
        draw_job(axes, by_job[job], link_speed)
        axes.set_title(TITLES[job], size=10, weight="bold")
    panels[0].set_ylabel("ms for a step (lower is better)")
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    machine = f"{cards.pop()}, with a link of {link_speed / 1e9:.0f} GB/s"
    figure.legend(
        lines.values(),
        lines,
        title=machine,
        loc="outside lower center",
        ncols=len(by_job),
        frameon=False,
    )
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("paging.svg"))
    options = parser.parse_args()
    draw([json.loads(path.read_text()) for path in options.results], options.output)
