"""Which classes a model takes for which."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from numpy.typing import NDArray

from graphattn.errors import check_choice
from graphattn.files import write_atomically

MOST_CLASSES = 40  # beyond this, only the classes in the most mistakes are drawn
MOST_WITH_COUNTS = 20
LONGEST_NAME = 24


def draw_confusion(
    labels: NDArray[np.int64], predictions: NDArray[np.int64], classes: Sequence[str], path: Path
) -> None:
    """Draw the confusion matrix: each cell counts images and is shaded by its share of the row."""
    kind = path.suffix.lower().lstrip(".")
    check_choice("picture format", kind, ("png", "svg", "pdf", "jpg"))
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

    names, families = _legible([classes[number] for number in shown], shown.tolist())
    style: dict[str, Any] = {"parse_math": False, "family": families, "fontsize": 9}
    ticks = range(len(shown))
    axes.set_xticks(ticks, names, rotation=45, ha="right", rotation_mode="anchor", **style)
    axes.set_yticks(ticks, names, **style)
    if len(shown) <= MOST_WITH_COUNTS:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 55 else "black"
            count = str(counts[row, column])
            axes.text(column, row, count, ha="center", va="center", color=colour, fontsize=8)
    picture = io.BytesIO()
    figure.savefig(picture, format=kind)
    write_atomically(path, picture.getvalue())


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


def _legible(names: list[str], numbers: list[int]) -> tuple[list[str], list[str]]:
    """Shortened names and the fonts that draw them. One that no font can is given by number."""
    missing = {ord(letter) for name in names for letter in name if letter.isprintable()}
    families = []
    fonts = font_manager.fontManager.ttflist
    for font in sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.name)):
        plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if missing and plain and Path(font.fname).exists():
            drawn = missing & font_manager.get_font(font.fname).get_charmap().keys()
            if drawn:
                families.append(font.name)
                missing -= drawn
    texts = [
        name if name.isprintable() and missing.isdisjoint(map(ord, name)) else f"class {number}"
        for name, number in zip(names, numbers, strict=True)
    ]
    short = [text if len(text) <= LONGEST_NAME else f"{text[:14]}…{text[-9:]}" for text in texts]
    return short, list(dict.fromkeys([*families, "DejaVu Sans"]))
