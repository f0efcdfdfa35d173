"""The rates as bars, with a panel for each measure and store."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.rig.results import OURS

_INCHES_PER_BAR = 0.22


def draw(panels: dict[str, dict[str, float]], path: Path) -> None:
    heights = [len(rates) + 1.5 for rates in panels.values()]
    figure = Figure((8, sum(heights) * _INCHES_PER_BAR + 0.3), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (title, rates) in zip(grid, panels.items(), strict=True):
        names = sorted(rates, key=rates.__getitem__)
        colours = [_colour(name) for name in names]
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(length=0, labelsize=9, labelbottom=False)
        axes.margins(x=0.12)
        axes.set_frame_on(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def _colour(name: str) -> str:
    if name.startswith(OURS):
        return "#1f6feb"
    return "#d0d7de" if name.startswith("bare") else "#6e7781"
