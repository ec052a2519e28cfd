"""A comparison's accuracies, seed by seed, beside its speeds."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from graphattn.vision.compare.summary import Row
from graphattn.vision.viz.drawing import LONGEST_NAME, Fonts, save_figure

STYLES = {  # by verdict
    "baseline": ("black", "s"),
    "better": ("#0072b2", ">"),
    "undecided": ("#6e6e6e", "o"),
    "worse": ("#d55e00", "<"),
}
OTHER = ("#cc79a7", "D")


def draw_comparison(rows: Sequence[Row], title: str, path: Path) -> None:
    """Draw a PNG with a line for each variant. The first one's mean is a rule behind them all."""
    speeds = [row.cost.training if row.cost else 0 for row in rows]
    timed = any(speeds)
    fonts = Fonts([title, *(row.name for row in rows)])
    labels = [
        _wrapped(row.name) if fonts.can_draw(row.name) else [f"variant {number}"]
        for number, row in enumerate(rows, 1)
    ]
    pitch = max(0.32, *(0.08 + 0.17 * len(lines) for lines in labels))
    figure = Figure(figsize=(9, 1.7 + pitch * len(rows)), dpi=120, layout="constrained")
    ratios = (5, 2)[: 1 + timed]
    panels = figure.subplots(1, len(ratios), sharey=True, squeeze=False, width_ratios=ratios)[0]
    _draw_accuracy(panels[0], rows)
    if timed:
        bars = panels[1].barh(range(len(rows)), speeds, 0.6, color="0.75")
        panels[1].bar_label(bars, [f" {speed:,.0f}" if speed else "" for speed in speeds], size=8)
        panels[1].set(xlabel="Training images a second", xmargin=0.2)
    for axes in panels:
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)

    panels[0].set_yticks(range(len(rows)), ["\n".join(lines) for lines in labels], **fonts.style)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    heading = title if fonts.can_draw(title) else "Comparison"
    figure.suptitle(textwrap.shorten(heading, 96, placeholder="…"), **fonts.style)
    keys = []
    for verdict in dict.fromkeys(row.verdict for row in rows if row.finished):
        colour, marker = STYLES.get(verdict, OTHER)
        keys.append(Line2D([], [], color=colour, marker=marker, label=verdict))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)


def _wrapped(name: str) -> list[str]:
    spaced = re.sub(r",(?=\S)", ", ", name) if len(name) > LONGEST_NAME else name
    return textwrap.wrap(spaced, LONGEST_NAME, max_lines=3, placeholder="…")


def _draw_accuracy(axes: Axes, rows: Sequence[Row]) -> None:
    first = rows[0]
    if first.mean is not None:
        axes.axvline(first.mean, color="0.8", linewidth=1, zorder=0)
    for line, row in enumerate(rows):
        colour, marker = STYLES.get(row.verdict, OTHER)
        if row.mean is None:
            place = axes.get_yaxis_transform()
            axes.text(0.01, line, row.verdict, color=colour, va="center", transform=place)
        else:
            axes.errorbar(row.mean, line, xerr=row.margin, color=colour, marker=marker)
            axes.plot(
                row.finished, [line + 0.25] * len(row.finished), ".", color=colour, alpha=0.45
            )
    axes.use_sticky_edges = False
    axes.set_xlabel("Top-1 (%): mean, interval against its baseline, and a dot for each seed")
