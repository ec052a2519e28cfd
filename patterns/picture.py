"""A pattern's picture: panels laid out as coloured boxes and labels, and those as SVG."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphattn.patterns.art import Cell
from graphattn.patterns.kernel import LEGEND
from graphattn.patterns.panels import (
    MARK_COLOURS,
    MOST_SLICES,
    TILE_COLOURS,
    Panel,
    kernel_panels,
    tiling_panels,
)
from graphattn.patterns.pattern import Pattern

Box = tuple[float, float, float, float]
"""Left, top, width and height, in pixels."""

PAPER, INK, EMPTY = "#ffffff", "#33404d", "#e9edf2"
FONT_SIZE = 13
_MARGIN, _GAP, _LINE = 12, 20, 22
_LETTER = 7  # about the width of a letter
_WRAP_AT = 560
_MOST_CELLS = {1: (64,), 2: (192, 192), 3: (MOST_SLICES, 40, 40)}


@dataclass
class Picture:
    """Boxes by colour, painted in the order of `boxes`, under labels at their left baseline."""

    width: float = 0
    height: float = 0
    boxes: dict[str, list[Box]] = field(default_factory=lambda: defaultdict(list))
    labels: list[tuple[float, float, str]] = field(default_factory=list)

    def svg(self) -> str:
        width, height = round(self.width), round(self.height)
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
            f'font-size="{FONT_SIZE}" fill="{INK}">',
            f'<rect width="{width}" height="{height}" rx="6" fill="{PAPER}"/>',
        ]
        for colour, boxes in self.boxes.items():
            path = "".join(f"M{x:g} {y:g}h{w:g}v{h:g}h{-w:g}z" for x, y, w, h in boxes)
            parts += [f'<path fill="{colour}" d="{path}"/>'] if boxes else []
        parts += [f'<text x="{x:g}" y="{y:g}">{escape(text)}</text>' for x, y, text in self.labels]
        return "\n".join([*parts, "</svg>\n"])


def draw_pattern(pattern: Pattern, grid: Cell) -> Picture:
    """The kernels beside the tiling of `grid`; above it in 1-D and 3-D."""
    kernels = kernel_panels(pattern)
    tiling = tiling_panels(pattern, grid, _MOST_CELLS[pattern.ndim])
    if pattern.ndim == 2:
        room = 288 if max(grid) <= 48 else 576
        return lay_out(
            [_sized(kernels, 168 if len(kernels) == 1 else 96, 24) + _sized(tiling, room, 16)],
            _WRAP_AT + room - 288,
        )
    if pattern.ndim == 1:
        room = 384 if grid[0] <= 32 else 576
        return lay_out([_sized(kernels, room, 24), _sized(tiling, room, 16)], _WRAP_AT)
    return lay_out([_sized(kernels, 96, 16), _sized(tiling, 160, 12)], _WRAP_AT)


def lay_out(
    rows: Sequence[Sequence[tuple[Panel, float]]], wrap_at: float, legend: bool = True
) -> Picture:
    """Rows of panels, each with the side of its cells, and a legend of the marks that they use."""
    picture = Picture()
    for colour in (EMPTY, *TILE_COLOURS, *MARK_COLOURS.values(), PAPER, INK):
        picture.boxes[colour] = []
    bottom = _MARGIN - _GAP / 2
    for row in rows:
        left, top = float(_MARGIN), bottom + _GAP / 2
        for panel, side in row:
            height, width = (side * size for size in panel.marks.shape)
            width = max(width, _LETTER * len(panel.title))
            if left > _MARGIN and left + width > wrap_at:
                left, top = _MARGIN, bottom + _GAP / 2
            picture.labels.append((left, top + FONT_SIZE, panel.title))
            for colour, (x, y, w, h) in _boxes(panel, side):
                picture.boxes[colour].append((left + x, top + _LINE + y, w, h))
            picture.width = max(picture.width, left + width + _MARGIN)
            bottom, left = max(bottom, top + _LINE + height), left + width + _GAP

    picture.height = bottom + _MARGIN
    if not legend:
        return picture
    left = _MARGIN
    for mark, colour in MARK_COLOURS.items():
        if any((panel.marks == mark).any() for row in rows for panel, _ in row):
            picture.boxes[colour].append((left, bottom + 12, 12, 12))
            picture.labels.append((left + 17, bottom + 23, LEGEND[mark]))
            left += 24 + _LETTER * len(LEGEND[mark])
    picture.width, picture.height = max(picture.width, left), bottom + 24 + _MARGIN
    return picture


def _sized(panels: list[Panel], room: int, largest: int) -> list[tuple[Panel, float]]:
    """The panels with one side for their cells: whole pixels where there is room for that."""
    cells = max(max(panel.marks.shape) for panel in panels)
    return [(panel, min(room // cells or room / cells, largest)) for panel in panels]


def _boxes(panel: Panel, side: float) -> Iterator[tuple[str, Box]]:
    rows, columns = panel.marks.shape
    colours = np.array([*TILE_COLOURS, EMPTY])[panel.shade]
    for mark, colour in MARK_COLOURS.items():
        colours[panel.marks == mark] = colour
    for row, start, length, colour in _runs(colours):
        yield colour, (start * side, row * side, length * side, side)
    if side >= 6:
        yield from ((PAPER, (0, r * side - 0.5, columns * side, 1)) for r in range(1, rows))
        yield from ((PAPER, (c * side - 0.5, 0, 1, rows * side)) for c in range(1, columns))
    if side >= 4:
        for row, start, length, differs in _runs(panel.owner[1:] != panel.owner[:-1]):
            if differs:
                yield INK, (start * side - 0.5, (row + 1) * side - 0.5, length * side + 1, 1)
        for column, start, length, differs in _runs(panel.owner.T[1:] != panel.owner.T[:-1]):
            if differs:
                yield INK, ((column + 1) * side - 0.5, start * side - 0.5, 1, length * side + 1)


def _runs(array: NDArray[Any]) -> Iterator[tuple[int, int, int, Any]]:
    """The row, first column, length and value of each run of equal values."""
    for row, values in enumerate(array.tolist()):
        start = 0
        for value, run in itertools.groupby(values):
            length = len(list(run))
            yield row, start, length, value
            start += length
