"""A doughnut kernel: update cells that all hear the same sensor cells."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphattn.errors import InputError
from graphattn.patterns import art
from graphattn.patterns.limits import check_box
from graphattn.patterns.shape import Shape

LEGEND = {"U": "updated and sensed", "s": "only sensed", "H": "updated, not sensed"}


@dataclass(frozen=True)
class Kernel:
    """Every `update` cell hears every `sensor` cell. The two shapes share one origin.

    Examples:
        >>> print(Kernel(update=Shape.box(1, 1), sensor=Shape.box(1, 5)))
        s s U s s
    """

    update: Shape
    sensor: Shape

    def __post_init__(self) -> None:
        for role, shape, mark in (("update", self.update, "U"), ("sensor", self.sensor, "s")):
            if not isinstance(shape, Shape):
                raise InputError(f"a kernel's {role} must be a Shape, got {type(shape).__name__}")
            if not shape.cells:
                raise InputError(f"the kernel has no {role} cell; in art, mark one with {mark!r}")
        if self.update.ndim != self.sensor.ndim:
            raise InputError(
                f"the update shape is {self.update.ndim}-D "
                f"but the sensor shape is {self.sensor.ndim}-D"
            )
        axes = zip(*self.update, *self.sensor, strict=True)
        check_box([max(axis) - min(axis) + 1 for axis in axes])

    def shift(self, *steps: int) -> Kernel:
        """The kernel moved by `steps`, one number of cells for each axis.

        Examples:
            >>> Kernel(Shape([0]), Shape([-1, 0])).shift(5).sensor
            Shape([(4,), (5,)])
        """
        return Kernel(self.update.shift(*steps), self.sensor.shift(*steps))

    def __str__(self) -> str:
        return art.draw(marks(self))


def marks(kernel: Kernel) -> dict[art.Cell, str]:
    """The character of each cell of `kernel`."""
    sensed = dict.fromkeys(kernel.sensor, "s")
    return sensed | {cell: "U" if cell in sensed else "H" for cell in kernel.update}


def parse_kernels(text: str, ndim: int) -> list[Kernel]:
    """The kernels of art in which a line of dashes starts the next kernel."""
    drawings: list[list[art.Line]] = [[]]
    for number, line in art.numbered_lines(text):
        if set(line.strip()) == {"-"} and len(line.strip()) >= 3:
            drawings.append([])
        else:
            drawings[-1].append((number, line))
    return [_kernel(lines, ndim) for lines in drawings]


def draw_kernels(kernels: Sequence[Kernel]) -> str:
    """The art that `parse_kernels` reads back."""
    frame = [cell for kernel in kernels for cell in marks(kernel)]
    return "\n---\n".join(art.draw(marks(kernel), frame) for kernel in kernels)


def _kernel(lines: Iterable[art.Line], ndim: int) -> Kernel:
    cells = art.parse(lines, LEGEND, ndim)
    return Kernel(
        update=Shape(cell for cell, mark in cells.items() if mark != "s"),
        sensor=Shape(cell for cell, mark in cells.items() if mark != "H"),
    )
