"""A pattern as flat panels of cells, which the terminal and the pictures both draw."""

import math
from dataclasses import dataclass

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from graphattn.errors import by
from graphattn.patterns.art import Cell
from graphattn.patterns.kernel import marks
from graphattn.patterns.lattice import period
from graphattn.patterns.pattern import Pattern
from graphattn.patterns.shape import Ints, coordinates
from graphattn.patterns.tiling import ABSENT, tile

MARK_COLOURS = {"U": "#d9480f", "H": "#862e9c", "s": "#ffc247"}
TILE_COLOURS = ("#dbe7f5", "#a9c4e4", "#c5e3dc", "#d3cfea", "#8fb8c9", "#e6e2d3")
MOST_SLICES = 8


@dataclass(frozen=True)
class Panel:
    """Arrays of shape `(rows, columns)`, with a title."""

    title: str
    marks: NDArray[np.str_]
    """A character of the art, or "" where the cell has none."""
    owner: Ints
    """The copy of a kernel that updates the cell, or `ABSENT` where that is not drawn."""
    shade: Ints
    """A small number that differs between owners that touch, or `ABSENT`."""


def fitting_grid(pattern: Pattern, sizes: Cell) -> Cell:
    """`sizes`, rounded up where an axis wraps and the lattice does not divide it."""
    steps = [
        period(pattern.lattice, axis) if border == "wrap" else 1
        for axis, border in enumerate(pattern.border)
    ]
    return tuple(math.ceil(size / step) * step for size, step in zip(sizes, steps, strict=True))


def small_grid(pattern: Pattern) -> Cell:
    """A grid just large enough to show how the kernels repeat."""
    cells = coordinates(cell for kernel in pattern.kernels for cell in marks(kernel))
    updates = coordinates(cell for kernel in pattern.kernels for cell in kernel.update)
    extent, step = np.ptp(cells, axis=0) + 1, np.ptp(updates, axis=0) + 1
    if pattern.ndim == 3:
        sides = np.minimum(np.maximum(extent, step * 3), (MOST_SLICES, 32, 32))
    else:
        sides = np.clip(np.maximum(extent + 8, 3 * step), 18 if pattern.ndim == 2 else 24, 64)
    if pattern.ndim == 2 and _cell_by_cell(pattern):
        sides[1] = np.clip(3 * extent[1] + 2, sides[1], 64)  # room for the copy in the corner
    return fitting_grid(pattern, tuple(sides.tolist()))


def kernel_panels(pattern: Pattern) -> list[Panel]:
    """Each kernel's art, with a panel for each slice of a 3-D one."""
    panels = []
    for number, kernel in enumerate(pattern.kernels, start=1):
        drawn = marks(kernel)
        cells = np.pad(coordinates(drawn), ((0, 0), (3 - pattern.ndim, 0)))
        corner = cells.min(0)
        art = np.full(np.ptp(cells, axis=0) + 1, "")
        art[tuple((cells - corner).T)] = list(drawn.values())
        name = "kernel" if len(pattern.kernels) == 1 else f"kernel {number}"
        for depth in np.unique(cells[:, 0]).tolist():
            title = f"{name}, slice {depth}" if pattern.ndim == 3 else name
            panels.append(plain_panel(title, art[depth - corner[0]]))
    return panels


def tiling_panels(pattern: Pattern, grid: Cell, most: Cell) -> list[Panel]:
    """The start of the tiling, up to `most` cells on each axis, with one copy of a kernel marked.

    Where each cell has its own copy, the corner's is marked too, to show the border. A 1-D tiling
    has a row for each copy.
    """
    copies = [row for t in tile(pattern, grid) for row in zip(t.update, t.sensor, strict=True)]
    owner = np.empty(math.prod(grid) + 1, dtype=np.int64)  # `ABSENT` writes to the spare last item
    for number, (update, _) in enumerate(copies):
        owner[update] = number
    shown = tuple(map(min, grid, most))
    window = tuple(slice(size) for size in shown)
    owner = owner[:-1].reshape(grid)[window]
    where = by(grid) if shown == grid else f"the first {by(shown)} of {by(grid)}"

    def marked(number: int) -> NDArray[np.str_]:
        update, sensor = copies[number]
        art = np.full(math.prod(grid) + 1, "")
        art[update], art[sensor], art[np.intersect1d(update, sensor)] = "H", "s", "U"
        return art[:-1].reshape(grid)[window]

    if pattern.ndim == 1:
        rows = [marked(number) for number in dict.fromkeys(owner.tolist())]
        return [plain_panel(f"a row a kernel, on {where} cells", np.stack(rows))]
    focus = [size // 2 for size in shown]
    if pattern.ndim == 2 and _cell_by_cell(pattern):
        focus[1] = 2 * shown[1] // 3
    art = marked(int(owner[tuple(focus)]))
    if _cell_by_cell(pattern):
        corner = marked(int(owner.flat[0]))
        if not ((art != "") & (corner != "")).any():
            art = np.where(art == "", corner, art)
        owner = np.full_like(owner, ABSENT)  # a tile for each cell would only hide the marks
    shade = _shades(owner)
    if pattern.ndim == 2:
        return [Panel(f"on {where} cells", art, owner, shade)]
    titles = [f"slice {depth} of {by(grid)}" for depth in range(shown[0])]
    return [Panel(title, art[i], owner[i], shade[i]) for i, title in enumerate(titles)]


def _cell_by_cell(pattern: Pattern) -> bool:
    return all(len(kernel.update) == 1 for kernel in pattern.kernels)


def plain_panel(title: str, art: NDArray[np.str_]) -> Panel:
    """Marks alone, on no tiling."""
    nobody = np.full(art.shape, ABSENT)
    return Panel(title, art, nobody, nobody)


def _shades(owner: Ints) -> Ints:
    touching = nx.Graph()
    touching.add_nodes_from(np.unique(owner).tolist())
    for plane in (owner, owner.swapaxes(-1, -2)):
        pairs = zip(plane[..., :-1].ravel().tolist(), plane[..., 1:].ravel().tolist(), strict=True)
        touching.add_edges_from((a, b) for a, b in pairs if a != b)
    # DSATUR finds the fewest colours of a regular tiling, but in quadratic time.
    colours = nx.greedy_color(touching, "DSATUR" if len(touching) <= 500 else "largest_first")
    shade = np.vectorize(colours.get, otypes=[np.int64])(owner) % len(TILE_COLOURS)
    return np.where(owner == ABSENT, ABSENT, shade)
