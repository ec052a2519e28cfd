"""A patch's neighbours over the image, beside the adjacency matrix, as in GHA-ViT's Figure 3."""

import dataclasses
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from PIL import Image

from graphattn.errors import by
from graphattn.vision.images.memory import as_picture
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.images.reading import read_image
from graphattn.vision.viz.drawing import save_figure
from graphattn.vision.viz.neighbours import Neighbours

STRONGEST = 5
_BACKDROP_SIDE = 512
_RED, _YELLOW = "#ff2d2d", "#ffd400"


def backdrop(path: str | Path, preprocessing: Preprocessing) -> Image.Image:
    """The part of an image file that the model sees, in more detail where the file has more."""
    image = read_image(path, _BACKDROP_SIDE, preprocessing.shown)
    if not isinstance(image, Image.Image):  # of more than 8 bits: shown from its least to its most
        image = as_picture(np.interp(image, (image.min(), image.max()), (0, 255)).astype(np.uint8))
    height, width = preprocessing.size
    times = min(image.height // height, image.width // width, _BACKDROP_SIDE // max(height, width))
    size = (height * max(times, 1), width * max(times, 1))
    return as_picture(dataclasses.replace(preprocessing, size=size).fit(image)).convert("RGB")


def draw_explanation(
    found: Neighbours, image: Image.Image, input_size: tuple[int, int], path: Path
) -> None:
    """Draw three panels. `image` shows the model's input, which is `input_size` pixels."""
    figure = Figure(figsize=(12, 4.1), dpi=110, layout="constrained")
    strongest, overlay, adjacency = figure.subplots(1, 3)
    heads = f"mean of {found.heads} heads" if found.head is None else f"head {found.head}"
    figure.suptitle(
        f"Layer {found.layer} (of 0–{found.layers - 1}), {by(found.weights.shape)} patches, {heads}"
    )
    # In units of patches. A last row or column that is padded reaches past the image.
    extent = (0, input_size[1] / found.stride, input_size[0] / found.stride, 0)
    strongest.imshow(image, extent=extent, interpolation="nearest")
    _draw_strongest(strongest, found)
    pale = (125 + np.asarray(image.convert("L").convert("RGB")) // 2).astype(np.uint8)
    overlay.imshow(pale, extent=extent, interpolation="nearest")
    _draw_weights(overlay, found)
    _frame_patches(strongest, found, *map(range, found.weights.shape))
    _frame_patches(overlay, found, *_close_up(found))
    _draw_matrix(adjacency, found)
    save_figure(figure, path, bbox_inches="tight")


def _draw_strongest(axes: Axes, found: Neighbours) -> None:
    ranked = found.ranked()[:STRONGEST]
    for rank, (row, column, _) in enumerate(ranked, start=1):
        axes.add_patch(Rectangle((column, row), 1, 1, fill=False, color=_YELLOW, linewidth=1.5))
        if max(found.weights.shape) <= 32:
            axes.text(
                column + 0.5,
                row + 0.55,
                str(rank),
                ha="center",
                va="center",
                color=_YELLOW,
                fontsize=min(12, 170 / max(found.weights.shape)),
                path_effects=[withStroke(linewidth=2, foreground="black")],
            )
    row, column = found.patch
    axes.set_title(f"Patch {row},{column} (red) and whom it hears most", fontsize=11)


def _draw_weights(axes: Axes, found: Neighbours) -> None:
    rows, columns = found.weights.shape
    norm = Normalize(0, np.nanmax(found.weights, initial=1e-9))
    shown = axes.imshow(
        found.weights,
        colormaps["viridis"],
        norm,
        alpha=0.72,
        extent=(0, columns, rows, 0),
        interpolation="nearest",
    )
    axes.figure.colorbar(shown, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    axes.set_title(f"The weights of its {len(found.ranked()):,} neighbours", fontsize=11)


def _close_up(found: Neighbours) -> list[range]:
    """The rows and columns around the neighbours, if they would be a speck on the whole grid."""
    sizes = found.weights.shape
    places = np.array([found.patch, *(neighbour[:2] for neighbour in found.ranked())])
    side = int(np.ptp(places, axis=0).max()) + 5
    if max(sizes) <= 20 or 2 * side > max(sizes):
        return [range(size) for size in sizes]
    starts = np.maximum(np.minimum(places.min(0) - 2, np.array(sizes) - side), 0).tolist()
    return [range(size)[start : start + side] for start, size in zip(starts, sizes, strict=True)]


def _frame_patches(axes: Axes, found: Neighbours, rows: range, columns: range) -> None:
    row, column = found.patch
    own = Rectangle((column, row), 1, 1, fill=False, color=_RED, linewidth=2, zorder=2.5)
    axes.add_patch(own)
    for axis, span in ((axes.xaxis, columns), (axes.yaxis, rows)):
        numbers = span[:: -(-len(span) // 8)]
        axis.set_ticks([number + 0.5 for number in numbers], [str(number) for number in numbers])
    axes.set(xlim=(columns.start, columns.stop), ylim=(rows.stop, rows.start))
    axes.set(xlabel="column", ylabel="row")


def _draw_matrix(axes: Axes, found: Neighbours) -> None:
    nodes, end = found.weights.size, len(found.matrix) * found.block - 0.5
    norm = PowerNorm(0.5, 0, np.nanmax(found.matrix, initial=1e-9))  # or a few edges outshine all
    extent = (-0.5, end, end, -0.5)
    shown = axes.imshow(found.matrix, colormaps["viridis"], norm, extent=extent)
    axes.figure.colorbar(shown, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    own = found.patch[0] * found.weights.shape[1] + found.patch[1]
    row = Rectangle((-0.5, own - 0.5), nodes, 1, fill=False, color=_RED, linewidth=0.9)
    axes.add_patch(row)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel="patch that is heard", ylabel="patch that hears")
    axes.set_title("Adjacency matrix (white: no edge)", fontsize=11)
