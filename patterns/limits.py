"""The largest shapes and grids that are accepted, so that a typo fails at once."""

import math
from collections.abc import Iterable, Sequence

from graphattn.errors import InputError, by, check_count

MAX_SHAPE_CELLS = 2**14
MAX_SHAPE_BOX = 2**20
MAX_UPDATE_CELLS = 2**12
MAX_GRID_CELLS = 2**24
MAX_TABLE_ENTRIES = 2**27


def check_limit(what: str, count: int, limit: int, remedy: str = "") -> None:
    if count > limit:
        advice = f"; {remedy}" if remedy else ""
        raise InputError(f"{what} is limited to {limit:,}, got {count:,}{advice}")


def check_ndim(ndim: int) -> int:
    if check_count("ndim", ndim) > 3:
        raise InputError(f"ndim must be 1, 2 or 3, got {ndim!r}")
    return ndim


def check_box(sizes: Sequence[int]) -> None:
    check_limit("the number of cells in a shape's bounding box", math.prod(sizes), MAX_SHAPE_BOX)


def check_grid(grid: int | Iterable[int], ndim: int | None = None) -> tuple[int, ...]:
    """`grid` as a tuple of sizes, after checking its dimensions and its size."""
    given = grid if isinstance(grid, Iterable) else (grid,)
    sizes = tuple(check_count("each side of a grid", size) for size in given)
    if not 1 <= len(sizes) <= 3:
        raise InputError(f"a grid has 1, 2 or 3 dimensions, got {sizes}")
    if ndim is not None and len(sizes) != ndim:
        raise InputError(f"the pattern is {ndim}-D but the grid {by(sizes)} is {len(sizes)}-D")
    check_limit("the number of cells in a grid", math.prod(sizes), MAX_GRID_CELLS)
    return sizes
