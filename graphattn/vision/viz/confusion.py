"""Which classes a model takes for which."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from graphattn.vision.viz.drawing import LONGEST_NAME, Fonts, save_figure

MOST_CLASSES = 40  # beyond this, only the classes in the most mistakes are drawn
MOST_WITH_COUNTS = 20


def draw_confusion(
    labels: NDArray[np.int64], predictions: NDArray[np.int64], classes: Sequence[str], path: Path
) -> None:
    """Draw the confusion matrix: each cell counts images and is shaded by its share of the row."""
    shown, counts = most_confused(labels, predictions, len(classes))
    totals = np.bincount(labels, minlength=len(classes))[shown, None]
    shares = 100 * counts / np.maximum(totals, 1)

    side = 3.8 + 0.3 * min(len(shown), 24)
    figure = Figure(figsize=(side + 1, side), dpi=120, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, shrink=0.7, label="% of the true class")
    title = f"Top-1 {np.mean(labels == predictions):.2%} on {len(labels):,} images"
    if len(shown) < len(classes):
        title += f": the {len(shown)} most confused of {len(classes):,} classes"
    axes.set(title=title, xlabel="predicted", ylabel="true")

    fonts = Fonts(classes[number] for number in shown)
    names = [_shortened(classes[n]) if fonts.can_draw(classes[n]) else f"class {n}" for n in shown]
    style: dict[str, Any] = fonts.style | {"fontsize": 9}
    ticks = range(len(shown))
    axes.set_xticks(ticks, names, rotation=45, ha="right", rotation_mode="anchor", **style)
    axes.set_yticks(ticks, names, **style)
    if len(shown) <= MOST_WITH_COUNTS:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 55 else "black"
            count = str(counts[row, column])
            axes.text(column, row, count, ha="center", va="center", color=colour, fontsize=8)
    save_figure(figure, path)


def most_confused(
    labels: NDArray[np.int64], predictions: NDArray[np.int64], classes: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The classes to draw, and their `(true, predicted)` counts."""
    wrong = labels != predictions
    mistakes = np.bincount(np.r_[labels[wrong], predictions[wrong]], minlength=classes)
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES])
    both = np.isin(labels, shown) & np.isin(predictions, shown)
    counts = np.zeros((len(shown), len(shown)), dtype=np.int64)
    np.add.at(counts, (shown.searchsorted(labels[both]), shown.searchsorted(predictions[both])), 1)
    return shown, counts


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[:14]}…{name[-9:]}"
