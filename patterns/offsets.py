"""The table of relative offsets that a position bias is looked up in."""

import numpy as np

from graphattn.patterns.art import Cell
from graphattn.patterns.kernel import Kernel
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_limit
from graphattn.patterns.pattern import SLIDING
from graphattn.patterns.shape import Ints, coordinates
from graphattn.patterns.tiling import sensor_steps, slide


def table_shape(kernel: Kernel, border: tuple[str, ...]) -> Cell:
    """The extent of the offsets sensor − update on each axis. It does not depend on the grid."""
    low, high, step = _span(kernel, border)
    return tuple(((high - low) // step + 1).tolist())


def table_index(kernel: Kernel, border: tuple[str, ...], slides: Ints) -> Ints:
    """`(variants, update cells, sensor cells)`: each pair's row-major place in the table."""
    update, sensor = coordinates(kernel.update), coordinates(kernel.sensor)
    pairs = len(slides) * len(update) * len(sensor)
    check_limit("the number of cell pairs in a relative bias", pairs, MAX_TABLE_ENTRIES)
    low, _, step = _span(kernel, border)
    places = (slides[:, None, None] + sensor - update[:, None] - low) // step
    axes = tuple(np.moveaxis(places, -1, 0))
    # On a finer grid of sensors a tile can slide further than the table reaches.
    return np.asarray(np.ravel_multi_index(axes, table_shape(kernel, border), mode="clip"))


def _span(kernel: Kernel, border: tuple[str, ...]) -> tuple[Ints, Ints, Ints]:
    """On each axis, the lowest offset, the highest, and the spacing between them."""
    update, sensor = coordinates(kernel.update), coordinates(kernel.sensor)
    low, high = sensor.min(0) - update.max(0), sensor.max(0) - update.min(0)
    far = 2**40
    for axis in (axis for axis, name in enumerate(border) if name in SLIDING):
        # The tiles that slide furthest have just one row of update cells on the grid.
        extremes = np.array([-update[:, axis].max(), -update[:, axis].min()])
        for size in (far, 1):
            moves = slide(kernel, axis, extremes + np.array([0, size - 1]), size)
            low[axis] = min(low[axis], sensor[:, axis].min() - update[:, axis].max() + moves.min())
            high[axis] = max(
                high[axis], sensor[:, axis].max() - update[:, axis].min() + moves.max()
            )
    step = np.gcd(sensor_steps(kernel), np.gcd.reduce(update - update[0], axis=0))
    return low, high, step
