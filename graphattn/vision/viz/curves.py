"""A run's loss and accuracy, epoch by epoch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from graphattn.vision.viz.drawing import save_figure


def draw_curves(
    history: Sequence[Mapping[str, Any]], best: Mapping[str, Any], split: str, path: Path
) -> None:
    """Draw the lines of `metrics.jsonl` as a PNG. `split` is what `val_*` was measured on."""
    figure = Figure(figsize=(9, 3.6), dpi=120, layout="constrained")
    losses, accuracy = figure.subplots(1, 2)
    epochs = [line["epoch"] for line in history]
    curves = (
        (losses, "train_loss", "training", "C0"),
        (losses, "val_loss", split, "C1"),
        (accuracy, "val_top1", split, "C1"),
    )
    for axes, key, label, colour in curves:
        values = [line[key] for line in history]
        axes.plot(epochs, values, color=colour, label=label, marker="." if len(epochs) < 60 else "")

    label = f"kept: {best['val_top1']:.2f}% at epoch {best['epoch']}"
    accuracy.plot(best["epoch"], best["val_top1"], "o", color="black", mfc="none", label=label)
    for axes, title in ((losses, "Loss"), (accuracy, "Top-1 accuracy (%)")):
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    save_figure(figure, path)
