"""Draws each contender's step time over eager PyTorch's."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.tables import Results, ratios

_BARS = {
    "lazy": ("lazyxla", "#0072b2"),
    "capture": ("lazyxla, captured", "#56b4e9"),
    "inductor": ("Inductor", "#999999"),
    "torch_xla": ("PyTorch/XLA 2.9", "#e69f00"),
}


def draw(table: dict[str, dict[str, Results]], limits: dict[str, float], file: Path) -> None:
    figure = Figure((9, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(_BARS)
    for place, (name, runs) in enumerate(table.items()):
        for at, (contender, (label, colour)) in enumerate(_BARS.items()):
            each = ratios(runs[contender], runs["eager"])
            middle, x = statistics.median(each), place + (at - 1.5) * width
            spread = [[middle - min(each)], [max(each) - middle]]
            axes.bar(x, middle - 1, width * 0.9, 1, yerr=spread, color=colour, label=None if place else label)
        limit = limits[name] / statistics.median(result["step_ms"] for result in runs["eager"])
        axes.hlines(limit, place - 0.4, place + 0.4, "#009e73", "dashed", label=None if place else "matrix work alone")
    ticks = [1 / 16, 1 / 4, 1 / 2, 1, 2, 4, 8, 16]
    axes.set_yscale("log")
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_xticks(range(len(table)), list(table))
    axes.axhline(1, color="black", linewidth=1)
    axes.set_ylabel("step time over eager's (lower is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(file)
