"""A set of cells, with set algebra and the symmetries of the grid."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphattn.errors import InputError, check_count
from graphattn.patterns import art
from graphattn.patterns.art import Cell
from graphattn.patterns.limits import MAX_SHAPE_CELLS, check_box, check_limit, check_ndim

Ints = NDArray[np.int64]


def as_cell(value: int | Iterable[int], what: str = "a cell", ndim: int | None = None) -> Cell:
    """`value` as a tuple of ints; a lone int is a 1-D cell."""
    try:
        cell = tuple(map(operator.index, value if isinstance(value, Iterable) else (value,)))
    except TypeError:
        raise InputError(f"{what} is made of whole numbers, got {value!r}") from None
    if ndim is not None and len(cell) != ndim:
        raise InputError(f"{what} needs {ndim} numbers, one for each axis, got {value!r}")
    if any(abs(number) >= 2**31 for number in cell):
        raise InputError(f"{what} must lie within ±2³¹, got {value!r}")
    return cell


@dataclass(frozen=True, init=False, repr=False)
class Shape:
    """A set of cells in 1, 2 or 3 dimensions, given by their offsets from the origin.

    Combine shapes with `|` (union), `&` (intersection) and `-` (difference). Iterating gives the
    cells in row-major order.

    Args:
        cells: Offsets such as `(row, column)`; plain ints in 1-D.

    Examples:
        >>> bar = Shape.box(1, 3)
        >>> print(bar | bar.rotate())
        . # .
        # # #
        . # .
    """

    cells: tuple[Cell, ...]

    def __init__(self, cells: Iterable[int | Sequence[int]]) -> None:
        if not isinstance(cells, Iterable):
            raise InputError(
                f"a shape takes a list of cells such as [(0, 0), (0, 1)], got {cells!r}"
            )
        unique: set[Cell] = set()
        for cell in cells:
            unique.add(as_cell(cell))
            if len(unique) > MAX_SHAPE_CELLS:
                raise InputError(f"a shape is limited to {MAX_SHAPE_CELLS:,} cells, got more")
        dimensions = {len(cell) for cell in unique}
        if len(dimensions) > 1 or not dimensions <= {1, 2, 3}:
            raise InputError(
                f"a shape's cells must all have 1, 2 or 3 coordinates, got {sorted(dimensions)}"
            )
        check_box([max(axis) - min(axis) + 1 for axis in zip(*unique, strict=True)])
        object.__setattr__(self, "cells", tuple(sorted(unique)))

    @classmethod
    def box(cls, *sizes: int) -> Shape:
        """A full box around the origin, which is cell `size // 2` along each axis.

        Args:
            *sizes: The number of cells along each axis.

        Examples:
            >>> Shape.box(1, 3)
            Shape([(0, -1), (0, 0), (0, 1)])
        """
        check_box([check_count("each side of a box", size) for size in sizes])
        return cls(itertools.product(*(range(-(n // 2), n - n // 2) for n in sizes)))

    @classmethod
    def from_mask(cls, mask: ArrayLike) -> Shape:
        """The true cells of a boolean array, centred on the origin as `box` is.

        Args:
            mask: Booleans with 1, 2 or 3 axes.

        Examples:
            >>> Shape.from_mask([True, False, True])
            Shape([(-1,), (1,)])
        """
        array = np.asarray(mask)
        check_box(array.shape)
        if not np.isin(array, (0, 1)).all():
            raise InputError(f"a mask holds only True and False, got other {array.dtype} values")
        return cls((np.argwhere(array) - np.array(array.shape) // 2).tolist())

    @classmethod
    def from_ascii(cls, text: str, ndim: int = 2) -> Shape:
        """The `#` cells of art drawn with `#` and `.`, centred on the origin as `box` is.

        Args:
            text: A line for each row. A blank line separates the slices of 3-D art.
            ndim: The number of axes.

        Examples:
            >>> Shape.from_ascii("# . #")
            Shape([(0, -1), (0, 1)])
        """
        lines = art.numbered_lines(text)
        cells = art.parse(lines, {"#": "a cell"}, ndim)
        filled = [(number, line.replace(art.EMPTY, "#")) for number, line in lines]
        last = max(art.parse(filled, {"#": "a cell"}, ndim), default=())
        return cls(cells).shift(*(-((index + 1) // 2) for index in last))

    @classmethod
    def from_predicate(cls, inside: Callable[..., object], reach: int, ndim: int = 2) -> Shape:
        """The cells within `reach` of the origin on every axis for which `inside(*cell)` holds.

        Args:
            inside: Takes one offset for each axis.
            reach: The largest offset to try.
            ndim: The number of axes.

        Examples:
            >>> Shape.from_predicate(lambda row, column: row == column, reach=1)
            Shape([(-1, -1), (0, 0), (1, 1)])
        """
        check_box([2 * check_count("reach", reach, 0) + 1] * check_ndim(ndim))
        cells = itertools.product(range(-reach, reach + 1), repeat=ndim)
        return cls(cell for cell in cells if inside(*cell))

    @property
    def ndim(self) -> int:
        """The number of axes; 0 for an empty shape."""
        return len(self.cells[0]) if self.cells else 0

    def shift(self, *steps: int) -> Shape:
        """The shape moved by `steps`, one number of cells for each axis.

        Examples:
            >>> Shape.box(1, 1).shift(2, -1)
            Shape([(2, -1)])
        """
        move = as_cell(steps, "a shift", self.ndim or None)
        return Shape(tuple(map(operator.add, cell, move)) for cell in self)

    def dilate(self, by: int | Shape = 1) -> Shape:
        """The shape grown by `by` cells in every direction, or by a copy of `by` at each cell.

        Examples:
            >>> Shape.box(2, 2).dilate(1) == Shape.box(4, 4)
            True
        """
        if not self.cells:
            return self
        if not isinstance(by, Shape):
            by = Shape.box(*[2 * check_count("a dilation", by, 0) + 1] * self.ndim)
        self._check_same_ndim(by)
        check_limit("the number of cell pairs in a dilation", len(self) * len(by), 2**22)
        sums = coordinates(self)[:, None] + coordinates(by).reshape(-1, self.ndim)
        return Shape(np.unique(sums.reshape(-1, self.ndim), axis=0).tolist())

    def spread(self, step: int) -> Shape:
        """The shape with its cells `step` apart, as in a dilated convolution.

        Examples:
            >>> print(Shape.box(1, 3).spread(2))
            # . # . #
        """
        check_count("a spread's step", step)
        return Shape([number * step for number in cell] for cell in self)

    def mirror(self, axis: int = -1) -> Shape:
        """The shape reflected through the origin along `axis`.

        Examples:
            >>> Shape([(1, 2)]).mirror()
            Shape([(1, -2)])
        """
        axis = self._axis(axis)
        return Shape((*cell[:axis], -cell[axis], *cell[axis + 1 :]) for cell in self)

    def rotate(self, turns: int = 1, axes: tuple[int, int] = (-2, -1)) -> Shape:
        """The shape after anticlockwise quarter turns about the origin, as `numpy.rot90`.

        Args:
            turns: How many quarter turns.
            axes: The two axes of the plane to turn in.

        Examples:
            >>> Shape.box(1, 3).rotate() == Shape.box(3, 1)
            True
        """
        first, second = (self._axis(axis) for axis in axes)
        if first == second:
            raise InputError(f"a rotation needs two different axes, got {axes}")
        cells = coordinates(self)
        for _ in range(as_cell(turns, "turns")[0] % 4):
            cells[:, [first, second]] = cells[:, [second, first]] * (-1, 1)
        return Shape(cells.tolist())

    def __or__(self, other: Shape) -> Shape:
        self._check_same_ndim(other)
        return Shape({*self} | {*other})

    def __and__(self, other: Shape) -> Shape:
        self._check_same_ndim(other)
        return Shape({*self} & {*other})

    def __sub__(self, other: Shape) -> Shape:
        self._check_same_ndim(other)
        return Shape({*self} - {*other})

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[Cell]:
        return iter(self.cells)

    def __str__(self) -> str:
        return art.draw(dict.fromkeys(self, "#"))

    def __repr__(self) -> str:
        return f"Shape({list(self.cells)})"

    def _axis(self, axis: int) -> int:
        if axis not in range(-self.ndim, self.ndim):
            raise InputError(f"a {self.ndim}-D shape has no axis {axis!r}")
        return axis % self.ndim

    def _check_same_ndim(self, other: Shape) -> None:
        if not isinstance(other, Shape):
            raise InputError(f"a shape combines only with a Shape, got {type(other).__name__}")
        if self.cells and other.cells and self.ndim != other.ndim:
            raise InputError(f"cannot combine a {self.ndim}-D shape with a {other.ndim}-D one")


def coordinates(cells: Iterable[Cell]) -> Ints:
    """Cells as an array of shape `(cells, ndim)`."""
    return np.array(list(cells), dtype=np.int64)
