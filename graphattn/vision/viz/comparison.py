"""A comparison's accuracies, seed by seed, beside its speeds."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from graphattn.vision.viz.drawing import LONGEST_NAME, Fonts, save_figure

STYLES = {  # by verdict
    "baseline": ("black", "s"),
    "better": ("#0072b2", ">"),
    "undecided": ("#6e6e6e", "o"),
    "worse": ("#d55e00", "<"),
}
OTHER = ("#cc79a7", "D")


class Point(NamedTuple):
    """One variant: its accuracy for each seed, and its training images a second."""

    name: str
    seeds: Sequence[float]
    mean: float | None
    margin: float | None
    verdict: str
    speed: float | None


def draw_comparison(points: Sequence[Point], title: str, path: Path) -> None:
    """Draw a PNG with a line for each variant. The first one's mean is a rule behind them all."""
    timed = any(point.speed for point in points)
    fonts = Fonts([title, *(point.name for point in points)])
    labels = [
        _wrapped(point.name) if fonts.can_draw(point.name) else [f"variant {number}"]
        for number, point in enumerate(points, 1)
    ]
    pitch = max(0.32, *(0.08 + 0.17 * len(lines) for lines in labels))
    figure = Figure(figsize=(9, 1.7 + pitch * len(points)), dpi=120, layout="constrained")
    ratios = (5, 2)[: 1 + timed]
    panels = figure.subplots(1, len(ratios), sharey=True, squeeze=False, width_ratios=ratios)[0]
    _draw_accuracy(panels[0], points)
    if timed:
        bars = panels[1].barh(range(len(points)), [p.speed or 0 for p in points], 0.6, color="0.75")
        panels[1].bar_label(bars, [f" {p.speed:,.0f}" if p.speed else "" for p in points], size=8)
        panels[1].set(xlabel="Training images a second", xmargin=0.2)
    for axes in panels:
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)

    panels[0].set_yticks(range(len(points)), ["\n".join(lines) for lines in labels], **fonts.style)
    panels[0].set_ylim(len(points) - 0.5, -0.5)
    heading = title if fonts.can_draw(title) else "Comparison"
    figure.suptitle(textwrap.shorten(heading, 96, placeholder="…"), **fonts.style)
    keys = []
    for verdict in dict.fromkeys(point.verdict for point in points if point.seeds):
        colour, marker = STYLES.get(verdict, OTHER)
        keys.append(Line2D([], [], color=colour, marker=marker, label=verdict))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)


def _wrapped(name: str) -> list[str]:
    spaced = re.sub(r",(?=\S)", ", ", name) if len(name) > LONGEST_NAME else name
    return textwrap.wrap(spaced, LONGEST_NAME, max_lines=3, placeholder="…")


def _draw_accuracy(axes: Axes, points: Sequence[Point]) -> None:
    first = points[0]
    if first.mean is not None:
        axes.axvline(first.mean, color="0.8", linewidth=1, zorder=0)
    for line, point in enumerate(points):
        colour, marker = STYLES.get(point.verdict, OTHER)
        if point.mean is None:
            place = axes.get_yaxis_transform()
            axes.text(0.01, line, point.verdict, color=colour, va="center", transform=place)
        else:
            axes.errorbar(point.mean, line, xerr=point.margin, color=colour, marker=marker)
            axes.plot(point.seeds, [line + 0.25] * len(point.seeds), ".", color=colour, alpha=0.45)
    axes.use_sticky_edges = False
    axes.set_xlabel("Top-1 (%): mean, interval against its baseline, and a dot for each seed")
