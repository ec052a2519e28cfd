"""Kernels repeated on a lattice."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphattn.errors import InputError, check_choice
from graphattn.patterns import art
from graphattn.patterns import lattice as lattices
from graphattn.patterns.art import Cell
from graphattn.patterns.kernel import Kernel, draw_kernels, parse_kernels
from graphattn.patterns.lattice import Lattice
from graphattn.patterns.limits import MAX_UPDATE_CELLS, check_box, check_limit
from graphattn.patterns.shape import Shape, as_cell, coordinates

if TYPE_CHECKING:
    from graphattn.patterns.report import Report

BORDERS = ("clip", "slide", "wrap", "causal")
SLIDING = ("slide", "causal")


@dataclass(frozen=True, init=False, repr=False)
class Pattern:
    """Kernels repeated on a lattice, so that every cell of any grid is updated exactly once.

    A pattern is a value: it compares, hashes, prints as its art, and converts to plain data.
    `a * b` has the axes of `a`, then those of `b`: a cell hears those that both patterns allow.

    Args:
        *kernels: One kernel or several, in one frame. Their update cells together must tile.
        lattice: One step for each axis, such as `((2, 3), (0, 6))`. Found from the update cells
            when left out.
        offset: Where on the grid the bounding box of the update cells starts. When left out, each
            grid gets the position that needs the fewest kernels.
        border: `"clip"` drops the sensors outside the grid, `"slide"` moves the sensor shape
            inward, and `"wrap"` joins opposite sides. `"causal"` slides, then drops the sensors
            that lie after the update cell. One for all axes, or one for each.

    Raises:
        ValueError: If the update cells cannot tile; the message draws the gap or overlap.

    Examples:
        >>> pair = Shape.box(1, 2)
        >>> pattern = Pattern(Kernel(pair, pair.dilate(1)), border=("clip", "wrap"))
        >>> print(pattern)
        s s s s
        s U U s
        s s s s
        >>> pattern.lattice
        ((1, 0), (0, 2))
    """

    kernels: tuple[Kernel, ...]
    lattice: Lattice
    offset: Cell | None
    border: tuple[str, ...]
    _json: str = field(compare=False)

    def __init__(
        self,
        *kernels: Kernel,
        lattice: Iterable[int | Sequence[int]] | None = None,
        offset: int | Sequence[int] | None = None,
        border: str | Sequence[str] = "clip",
    ) -> None:
        update = coordinates(_update_cells(kernels))
        corner, ndim = update.min(0), update.shape[1]
        if lattice is None:
            steps = lattices.find(update - corner)
        else:
            steps = lattices.normal_form(lattice, ndim)
            lattices.check_tiles(update - corner, steps)
        if offset is not None:
            position = coordinates([as_cell(offset, "an offset", ndim)])[0]
            offset = tuple(lattices.wrap_into_box(position, steps).tolist())
        object.__setattr__(self, "kernels", tuple(kernel.shift(*-corner) for kernel in kernels))
        object.__setattr__(self, "lattice", steps)
        object.__setattr__(self, "offset", offset)
        object.__setattr__(self, "border", _borders(border, kernels, ndim))
        object.__setattr__(self, "_json", json.dumps(self.to_dict()))

    @classmethod
    def from_ascii(
        cls,
        text: str,
        *,
        ndim: int = 2,
        lattice: Iterable[int | Sequence[int]] | None = None,
        offset: int | Sequence[int] | None = None,
        border: str | Sequence[str] = "clip",
    ) -> Pattern:
        """A pattern drawn with `U` (updated and sensed), `s` (only sensed) and `.` (empty).

        `H` is a cell that hears without being sensed. Spaces are optional. A blank line separates
        the slices of 3-D art, and a line `---` starts another kernel in the same frame.

        Args:
            text: The art, with a line for each row.
            ndim: The number of axes.
            lattice: As in `Pattern`.
            offset: As in `Pattern`.
            border: As in `Pattern`.

        Examples:
            >>> Pattern.from_ascii("s s U", ndim=1).kernels[0].sensor
            Shape([(-2,), (-1,), (0,)])
        """
        return cls(*parse_kernels(text, ndim), lattice=lattice, offset=offset, border=border)

    @property
    def ndim(self) -> int:
        """The number of axes: 1 for sequences, 2 for images, 3 for video."""
        return len(self.lattice)

    def report(self, grid: int | Sequence[int]) -> Report:
        """Connectedness, receptive field and cost on `grid`, which has at most 32,768 cells.

        Examples:
            >>> from graphattn.patterns import cross
            >>> report = cross(1).report((5, 9))
            >>> report.edges, report.layers_to_hear_all, report.receptive_field[:3]
            (197, 12, (1, 5, 13))
        """
        from graphattn.patterns.report import make_report

        return make_report(self, grid)

    def to_dict(self) -> dict[str, Any]:
        """The pattern as lists, numbers and strings, ready for JSON or TOML.

        Examples:
            >>> Pattern.from_ascii("s U", ndim=1).to_dict()["kernels"]
            [{'update': [[0]], 'sensor': [[-1], [0]]}]
        """
        kernels = [
            {"update": _lists(kernel.update), "sensor": _lists(kernel.sensor)}
            for kernel in self.kernels
        ]
        data = {"kernels": kernels, "lattice": _lists(self.lattice), "border": list(self.border)}
        return data if self.offset is None else data | {"offset": list(self.offset)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Pattern:
        """The pattern that `to_dict` described as `data`.

        Examples:
            >>> pattern = Pattern.from_ascii("s U s")
            >>> Pattern.from_dict(pattern.to_dict()) == pattern
            True
        """
        try:
            for key in data:
                check_choice("pattern field", key, ("kernels", "lattice", "offset", "border"))
            kernels = [Kernel(Shape(k["update"]), Shape(k["sensor"])) for k in data["kernels"]]
            return cls(*kernels, **{key: data[key] for key in data if key != "kernels"})
        except (KeyError, TypeError) as error:
            raise InputError(
                "a stored pattern needs 'kernels', each with lists of 'update' and 'sensor' cells "
                f"({type(error).__name__}: {error})"
            ) from None

    def __mul__(self, other: Pattern) -> Pattern:
        if not isinstance(other, Pattern):
            return NotImplemented
        if (ndim := self.ndim + other.ndim) > 3:
            raise InputError(f"a product of patterns has at most 3 axes, got {ndim}")
        updated = [sum(len(kernel.update) for kernel in side.kernels) for side in (self, other)]
        check_limit("the number of update cells in a pattern", math.prod(updated), MAX_UPDATE_CELLS)
        kernels = [
            Kernel(_product(a.update, b.update), _product(a.sensor, b.sensor))
            for a, b in itertools.product(self.kernels, other.kernels)
        ]
        before, after = (0,) * self.ndim, (0,) * other.ndim
        placed = self.offset is not None or other.offset is not None
        return Pattern(
            *kernels,
            lattice=[*(s + after for s in self.lattice), *(before + s for s in other.lattice)],
            offset=(self.offset or before) + (other.offset or after) if placed else None,
            border=self.border + other.border,
        )

    def __str__(self) -> str:
        return draw_kernels(self.kernels)

    def _repr_svg_(self) -> str | None:
        """The kernel and its tiling, for notebooks. None makes them fall back on `repr`."""
        from graphattn.patterns import panels, picture

        grid = panels.small_grid(self)
        return picture.draw_pattern(self, grid).svg() if max(grid) <= 256 else None

    def __repr__(self) -> str:
        kernels = ", ".join(f"{len(k.sensor)}→{len(k.update)}" for k in self.kernels)
        return (
            f"<Pattern {kernels}, lattice={self.lattice}, offset={self.offset}, "
            f"border={self.border}>"
        )


def _lists(cells: Iterable[Cell]) -> list[list[int]]:
    return [list(cell) for cell in cells]


def _product(first: Shape, second: Shape) -> Shape:
    return Shape(a + b for a, b in itertools.product(first, second))


def _update_cells(kernels: Sequence[Kernel]) -> list[Cell]:
    if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
        given = ", ".join(type(kernel).__name__ for kernel in kernels) or "nothing"
        raise InputError(f"a pattern takes one or more Kernel(update, sensor), got {given}")
    if len(dimensions := {kernel.update.ndim for kernel in kernels}) > 1:
        raise InputError(f"a pattern's kernels must agree in dimensions, got {sorted(dimensions)}")
    times = Counter(cell for kernel in kernels for cell in kernel.update)
    check_limit("the number of update cells in a pattern", len(times), MAX_UPDATE_CELLS)
    check_box([max(axis) - min(axis) + 1 for axis in zip(*times, strict=True)])
    if max(times.values()) > 1:
        picture = art.draw({cell: "X" if count > 1 else "U" for cell, count in times.items()})
        raise InputError(
            f"the kernels overlap: the cells marked X are updated twice.\n\n{picture}\n\n"
            "Try moving one kernel with Kernel.shift, or draw them apart in the same frame."
        )
    return list(times)


def _borders(border: str | Sequence[str], kernels: Sequence[Kernel], ndim: int) -> tuple[str, ...]:
    borders = tuple(border) if isinstance(border, list | tuple) else (str(border),) * ndim
    if len(borders) != ndim:
        raise InputError(f"give one border, or one for each of the {ndim} axes, got {border!r}")
    for axis, name in enumerate(borders):
        check_choice("border", name, BORDERS)
        thickest = max(len({cell[axis] for cell in kernel.update}) for kernel in kernels)
        if name == "causal" and thickest > 1:
            raise InputError(
                f"a causal border needs update shapes one cell thick on its axis, got {thickest} "
                f"on axis {axis}: the cells of a kernel all hear the same sensors"
            )
    return borders
