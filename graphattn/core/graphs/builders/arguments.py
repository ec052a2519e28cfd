"""Checks on what builders are given."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphattn.core.tensors.checks import as_grid, check_alike, check_features, check_groups
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, by

Grid = Sequence[int] | None


def sides_of(q: Tensor, k: Tensor, grid: Grid, sensor_grid: Grid) -> dict[str, Any]:
    """The fields of a form from the nodes of `k` to those of `q`.

    Nodes before the grid's are global tokens. With a `sensor_grid` there are two node sets.
    """
    updates, sensors = pinned((q.shape[2], k.shape[2]))
    sizes = (updates,) if grid is None else as_grid(grid)
    if (leaders := updates - math.prod(sizes)) < 0:
        raise InputError(
            f"q has {updates:,} tokens but the {by(sizes)} grid has {math.prod(sizes):,}"
        )
    apart = sensor_grid is not None or sensors != updates
    sensor_sizes = as_grid(sensor_grid or (sensors - leaders,)) if apart else sizes
    if leaders + math.prod(sensor_sizes) != sensors:
        raise InputError(
            f"k has {sensors:,} tokens but the {by(sensor_sizes)} sensor grid and the "
            f"{leaders} global tokens are {leaders + math.prod(sensor_sizes):,}"
        )
    return {
        "sensors": sensors,
        "updates": updates,
        "grid": sizes,
        "sensor_grid": sensor_sizes,
        "global_tokens": leaders,
        "apart": apart,
    }


def check_scores(q: Tensor, k: Tensor, grid: Grid, sensor_grid: Grid) -> dict[str, Any]:
    """`sides_of`, for a builder that multiplies `q` and `k`."""
    check_features("q", q)
    check_features("k", k)
    check_alike("k", k, "q", q, "batch", "head_dim")
    check_groups("k", k, "q", q.shape[1])
    return sides_of(q, k, grid, sensor_grid)
