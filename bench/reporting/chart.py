"""The chart: one panel a shape, with each contender's speed as a multiple of the fastest peer's."""

import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reporting.ratios import OURS, Result, fastest_peer, grouped, timed

COLORS = {
    OURS: "#d1495b",
    "flash-2": "#9ecae1",
    "flash-attn": "#6baed6",
    "flash-3": "#4292c6",
    "flash-4": "#08519c",
    "varlen-attn": "#7fcdbb",
    "cudnn": "#5aa469",
    "flex": "#edae49",
    "flex, tuned": "#b5651d",
    "sdpa-loop": "#555555",
    "sdpa-padded": "#999999",
    "sdpa-mask": "#cccccc",
    "eager-loop": "#8d6a9f",
    "transformers": "#555555",
    "fla": "#4292c6",
    "flash-qla": "#08519c",
    "causal-conv1d": "#5aa469",
}


def bar_times(result: Result) -> dict[str, float]:
    """Each bar's median time. One bar stands for the fastest of FlexAttention's other settings."""
    medians: dict[str, float] = {}
    for name, entry in timed(result).items():
        label = "flex, tuned" if name.startswith("flex-") else name
        medians[label] = min(entry["both"]["median"], medians.get(label, math.inf))
    return medians


def draw_panel(axes: Axes, results: list[Result]) -> None:
    names = [name for name in COLORS if any(name in bar_times(result) for result in results)]
    width = 0.84 / max(len(names), 4)
    for place, result in enumerate(results):
        if (peer := fastest_peer(result, "both")) is None:
            continue
        for name, median in bar_times(result).items():
            x = place + (names.index(name) - (len(names) - 1) / 2) * width
            speed = timed(result)[peer]["both"]["median"] / median
            bars = axes.bar(x, speed, width, color=COLORS[name], label=name)
            if name == OURS:
                box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
                axes.bar_label(bars, [f"{speed:.2f}x"], padding=3, fontweight="bold", fontsize=9, bbox=box)
                if result["target"]:
                    axes.hlines(result["target"], x - width * 0.7, x + width * 0.7, "black", label="target")
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    axes.set_xticks(range(len(results)), [f"{result['workload']}\n{documents(result)}" for result in results])
    axes.set(xlim=(-0.6, len(results) - 0.4), ylabel="speed over the fastest peer")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def documents(result: Result) -> str:
    return f"{result['documents']:,} doc{'s' * (result['documents'] > 1)}"


def draw(run: dict[str, Any], path: Path) -> None:
    groups = grouped(run["results"])
    columns = 1 if len(groups) < 4 else 3
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(10 if columns == 1 else 18, 1 + 3.2 * rows), layout="constrained")
    legend: dict[str, Any] = {}
    for index, (title, results) in enumerate(groups.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(title, fontsize=10)
        draw_panel(axes, results)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.suptitle(f"Forward plus backward on {run['hardware']} (higher is better)")
    if labels := [label for label in (*COLORS, "target") if label in legend]:
        handles = [legend[label] for label in labels]
        figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=min(len(labels), 9),
            frameon=False,
            fontsize=9,
            columnspacing=1.2,
            handlelength=1.2,
        )
    figure.savefig(path, dpi=110)
