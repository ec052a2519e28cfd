"""Tables made for one grid, on another."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def resample(table: Tensor, old: Sequence[int], new: Sequence[int], axis: int = -1) -> Tensor:
    """Interpolate, linearly on each of its axes, a grid that is flattened into `axis`."""
    if tuple(old) == tuple(new):
        return table
    table = table.movedim(axis, -1).unflatten(-1, tuple(old))
    for size in reversed(new):
        lines = table.reshape(-1, 1, table.shape[-1])
        table = F.interpolate(lines, size, mode="linear").reshape(*table.shape[:-1], size)
        table = table.movedim(-1, -len(new))
    return table.flatten(-len(new)).movedim(-1, axis)


def resample_pairs(table: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """`resample` for a table `(…, cells, cells)`, along both of its grids."""
    return resample(resample(table, old, new, -1), old, new, -2)
