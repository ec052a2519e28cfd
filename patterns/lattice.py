"""Lattices on which update cells repeat so that each cell is updated exactly once.

A lattice is kept in Hermite normal form: an upper triangular matrix whose rows are its steps, in
2-D `(a, b)` and `(0, d)` with `0 ≤ b < d`. Equal lattices then have equal matrices, and the cells
of the box `a×d` stand for the classes of cells modulo the lattice.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from graphattn.errors import InputError
from graphattn.patterns import art
from graphattn.patterns.art import Cell
from graphattn.patterns.shape import Ints, as_cell

Lattice = tuple[Cell, ...]

_SEARCH_BUDGET = 2**26  # cells placed while searching; every 2-D search fits
_PICTURE_SIDE = 24


def normal_form(steps: Iterable[int | Sequence[int]], ndim: int) -> Lattice:
    """The lattice that `steps` generate."""
    if not isinstance(steps, Iterable):
        raise InputError(
            f"a lattice is a sequence of steps such as ((2, 0), (0, 2)), got {steps!r}"
        )
    rows = [list(as_cell(step, "each step of a lattice", ndim)) for step in steps]
    if len(rows) != ndim:
        raise InputError(f"a {ndim}-D lattice has {ndim} steps, got {len(rows)}")

    def reduce(row: int, pivot: int) -> None:
        times = rows[row][pivot] // rows[pivot][pivot]
        rows[row] = [x - times * y for x, y in zip(rows[row], rows[pivot], strict=True)]

    for axis in range(ndim):
        for below in range(axis + 1, ndim):
            while rows[below][axis]:  # Euclid's algorithm on two rows
                rows[axis], rows[below] = rows[below], rows[axis]
                reduce(below, axis)
        if rows[axis][axis] == 0:
            raise InputError(f"a lattice's steps must point in independent directions, got {steps}")
        if rows[axis][axis] < 0:
            rows[axis] = [-x for x in rows[axis]]
        for above in range(axis):
            reduce(above, axis)
    return tuple(tuple(row) for row in rows)


def class_box(lattice: Lattice) -> Cell:
    return tuple(step[axis] for axis, step in enumerate(lattice))


def wrap_into_box(cells: Ints, lattice: Lattice) -> Ints:
    """Each of `cells`, `(…, ndim)`, modulo the lattice."""
    for axis, step in enumerate(lattice):
        cells = cells - (cells[..., axis : axis + 1] // step[axis]) * np.array(step)
    return cells


def classes(cells: Ints, lattice: Lattice) -> Ints:
    """The row-major number of each cell's class modulo the lattice."""
    wrapped = np.moveaxis(wrap_into_box(cells, lattice), -1, 0)
    return np.asarray(np.ravel_multi_index(tuple(wrapped), class_box(lattice)))


def period(lattice: Lattice, axis: int) -> int:
    """The shortest move along `axis` that maps the lattice onto itself."""
    moves = np.zeros((math.prod(class_box(lattice)), len(lattice)), dtype=np.int64)
    moves[:, axis] = np.arange(1, len(moves) + 1)
    return int(np.argmax(classes(moves, lattice) == 0)) + 1


def find(update: Ints) -> Lattice:
    """The lattice on which `update` tiles: a rectangular one if any, else the first in order."""
    closest, most = None, 0
    for tried, lattice in enumerate(_candidates(*update.shape)):
        if tried * max(len(update), 1024) > _SEARCH_BUDGET:
            raise InputError(
                f"found no lattice for the {len(update):,} update cells among the first "
                f"{tried:,}; give one with lattice="
            )
        covered = int(np.count_nonzero(np.bincount(classes(update, lattice))))
        if covered == len(update):
            return lattice
        if covered > most:
            closest, most = lattice, covered
    assert closest is not None
    raise InputError(
        "the update cells cannot tile the grid: no lattice repeats them so that every cell is "
        f"updated once. The closest, with steps {closest}:\n\n{_picture(update, closest)}\n\n"
        "Try a box or a single cell as the update shape (the sensor shape can be anything), "
        "or add a second kernel that updates the gaps."
    )


def check_tiles(update: Ints, lattice: Lattice) -> None:
    """Refuse a lattice on which `update` leaves gaps or overlaps."""
    area = math.prod(class_box(lattice))
    if area == len(update) == len(np.unique(classes(update, lattice))):
        return
    try:
        remedy = f"Leave the lattice out, or use {find(update)}."
    except InputError:
        remedy = "Try a box as the update shape, or add a second kernel that updates the gaps."
    picture = f":\n\n{_picture(update, lattice)}\n\n" if area < 2**31 else ". "
    raise InputError(
        f"the {len(update)} update cells cannot tile the grid with steps {lattice}, which repeat "
        f"every {area} cells{picture}{remedy}"
    )


def _candidates(cells: int, ndim: int) -> Iterator[Lattice]:
    boxes = list(_factorings(cells, ndim))
    above = list(itertools.combinations(range(ndim), 2))
    for box in boxes:
        yield tuple(tuple(row) for row in np.diag(box).tolist())
    for box in boxes:
        for entries in itertools.product(*(range(box[column]) for _, column in above)):
            matrix = np.diag(box)
            for place, entry in zip(above, entries, strict=True):
                matrix[place] = entry
            if any(entries):
                yield tuple(tuple(row) for row in matrix.tolist())


def _factorings(number: int, parts: int) -> Iterator[Cell]:
    if parts == 1:
        yield (number,)
        return
    for first in range(1, number + 1):
        if number % first == 0:
            yield from ((first, *rest) for rest in _factorings(number // first, parts - 1))


def _picture(update: Ints, lattice: Lattice) -> str:
    """One copy of the update cells among the others, with the gaps and overlaps marked."""
    own = {tuple(cell) for cell in update.tolist()}
    numbers, counts = np.unique(classes(update, lattice), return_counts=True)
    times = dict(zip(numbers.tolist(), counts.tolist(), strict=True))
    spans = [
        range(low - 2, min(high + 3, low + _PICTURE_SIDE))
        for low, high in zip(update.min(0), update.max(0), strict=True)
    ]
    if len(spans) == 3:
        spans[0] = spans[0][2:5]
    cells = list(itertools.product(*spans))
    marks = {}
    for cell, number in zip(cells, classes(np.array(cells), lattice).tolist(), strict=True):
        once = "U" if cell in own else "u"
        marks[cell] = {0: ".", 1: once}.get(times.get(number, 0), "X")
    return f"{art.draw(marks)}\n\nU: the update cells, u: their copies, X: overlap, .: gap"
