"""Where the nodes lie, and the two fixed ways of telling attention: RoPE and ALiBi."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Grid
from graphattn.core.forms.tables import Layout
from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.precision import wide
from graphattn.core.tensors.private import constant
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, by
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_limit
from graphattn.patterns.shape import coordinates

ROPE_BASE = 10_000
"""The longest wavelength over the shortest, on one axis. With more axes it is their product."""


def rotated(x: Tensor, grid: Grid, update_grid: Grid) -> Tensor:
    """RoPE (Su et al. 2021) for `(batch, heads, nodes, dim)`, with nodes on `grid`.

    Each axis turns an equal share of the neighbouring pairs of channels, the first axis the first
    share. Channels that are left over, and global tokens, stay as they are.
    """
    _check_axes("rope", grid, update_grid)
    nodes, dim = pinned(x.shape[2:])
    if dim < 2 * len(grid):
        raise InputError(
            f"rope turns a pair of channels for each of the {len(grid)} axes, so it needs heads of "
            f"at least {2 * len(grid)}, got {dim}"
        )
    cos, sin = _turns(grid, update_grid, nodes, dim // 2, x.device, wide(x.dtype))
    even, odd = x[..., 0 : dim - 1 : 2], x[..., 1::2]
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    turned = turned.flatten(-2).to(x.dtype)
    return torch.cat([turned, x[..., -1:]], dim=-1) if dim % 2 else turned


def alibi_slopes(heads: int, like: Tensor) -> Tensor:
    """What a cell of distance costs each head (Press et al. 2022): `2^(−8h/heads)`, from h = 1."""
    number = torch.arange(1, heads + 1, device=like.device, dtype=wide(like.dtype))
    slopes: Tensor = 2 ** (-8 * number / heads)
    return slopes


@constant
def has_distance_tables(layout: Layout) -> bool:
    """Whether tiles of one variant have the same distances, so that a table can hold them."""
    pattern, grid, sensor_grid, _ = layout
    return not pattern or (grid == sensor_grid and "wrap" not in tables.decode(pattern).border)


def distance_tables(
    layout: Layout, grid: Grid, sensor_grid: Grid, like: Tensor
) -> tuple[Tensor, ...]:
    """For each kernel, `(variants, update cells, sensor cells)`."""
    if layout[0]:
        return _in_kernels(layout, like.device, wide(like.dtype))
    _check_axes("alibi", sensor_grid, grid)
    updates, sensors = (
        _places(own, grid, like.device, wide(like.dtype)) for own in (grid, sensor_grid)
    )
    check_limit(
        "the number of entries in a position bias", len(updates) * len(sensors), MAX_TABLE_ENTRIES
    )
    return ((updates[:, None] - sensors).norm(dim=-1)[None],)


def edge_distances(form: Form, grid: Grid, sensor_grid: Grid, like: Tensor) -> Tensor:
    """`(edges,)`, with 0 on those of global tokens."""
    _check_axes("alibi", sensor_grid, grid)
    updates, sensors = (
        _places(own, grid, like.device, wide(like.dtype)) for own in (grid, sensor_grid)
    )
    sensor, update = (node - (form.updates - len(updates)) for node in form.edge_list(like.device))
    distances = (updates[update.clamp(min=0)] - sensors[sensor.clamp(min=0)]).norm(dim=-1)
    return torch.where((sensor >= 0) & (update >= 0), distances, 0)


def _check_axes(what: str, grid: Grid, update_grid: Grid) -> None:
    if len(grid) != len(update_grid):
        raise InputError(
            f"{what} needs x and context on grids with the same axes, got {by(update_grid)} and "
            f"{by(grid)}"
        )


@planned
def _places(grid: Grid, update_grid: Grid, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`(cells, axes)`: the middle of each cell of `grid`, in cells of `update_grid`."""
    axes = [
        (torch.arange(size, dtype=dtype, device=device) + 0.5) * (other / size) - 0.5
        for size, other in zip(grid, update_grid, strict=True)
    ]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).flatten(0, -2)


@planned
def _turns(
    grid: Grid, update_grid: Grid, nodes: int, pairs: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The cosine and the sine of each node's angle for each pair of channels."""
    places, each = (
        _places(grid, update_grid, torch.device("cpu"), torch.float64),
        pairs // len(grid),
    )
    rates = ROPE_BASE ** (-torch.arange(each, dtype=torch.float64) / (each * len(grid)))
    angles = (places[..., None] * rates).flatten(1)
    angles = F.pad(angles, (0, pairs - angles.shape[1], nodes - len(places), 0))
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


@planned
def _in_kernels(layout: Layout, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    offsets = [
        own.slides[:, None, None] + coordinates(kernel.sensor) - coordinates(kernel.update)[:, None]
        for kernel, own in zip(tables.decode(layout[0]).kernels, tables.tiles(layout), strict=True)
    ]
    return tuple(torch.from_numpy(own).to(device, dtype).norm(dim=-1) for own in offsets)
