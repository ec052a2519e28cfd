"""Where the nodes lie, and the two fixed ways of telling attention: RoPE and ALiBi."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Grid
from graphattn.core.forms.tables import Laid
from graphattn.core.layers.bias import ByPair
from graphattn.core.layers.boxes import box_of
from graphattn.core.layers.tokens import Nodes
from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.precision import wide
from graphattn.core.tensors.private import constant
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, by
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_limit
from graphattn.patterns.shape import coordinates

ROPE_BASE = 10_000
"""The longest wavelength over the shortest, on one axis. With more axes it is their product."""

Axes = tuple[int, ...]
Grids = tuple[Grid, Grid]
"""That of the update nodes, and that of the sensors."""
Masks = tuple[Tensor | None, Tensor | None]


def rotated(
    q: Tensor, k: Tensor, updates: Nodes, sensors: Nodes, causal: Axes
) -> tuple[Tensor, Tensor]:
    """RoPE (Su et al. 2021) for `(batch, heads, nodes, dim)`.

    Each axis turns an equal share of the neighbouring pairs of channels, the first axis the first
    share. Channels that are left over, and global tokens, stay as they are.
    """
    grids, masks = (updates.grid, sensors.grid), (updates.mask, sensors.mask)
    _check_axes("rope", grids)
    (dim,), axes, leaders = pinned(q.shape[3:]), len(updates.grid), updates.global_tokens
    if dim < 2 * axes:
        raise InputError(
            f"rope turns a pair of channels for each of the {axes} axes, so it needs heads of "
            f"at least {2 * axes}, got {dim}"
        )
    only_offsets_count = sensors is updates and not leaders
    if only_offsets_count or (updates.mask is None and sensors.mask is None):
        turns = _planned_turns(grids, causal, leaders, dim // 2, q.device, wide(q.dtype))
    else:
        places = _places(grids, masks, causal, q.device)
        turns = tuple([_turns(own, leaders, dim // 2).to(wide(q.dtype)) for own in places])
    return _turned(q, turns[0]), _turned(k, turns[-1])


def alibi_slopes(heads: int, like: Tensor) -> Tensor:
    """What a cell of distance costs each head (Press et al. 2022): `2^(−8h/heads)`, from h = 1."""
    number = torch.arange(1, heads + 1, device=like.device, dtype=wide(like.dtype))
    slopes: Tensor = 2 ** (-8 * number / heads)
    return slopes


@constant
def has_distance_tables(laid: Laid) -> bool:
    """Whether tiles of one variant have the same distances, so that a table can hold them."""
    pattern, grid, sensor_grid, _ = laid
    return not pattern or (grid == sensor_grid and "wrap" not in tables.decode(pattern).border)


def distance_tables(laid: Laid, grids: Grids, like: Tensor) -> tuple[Tensor, ...]:
    """For each kernel, `(variants, update cells, sensor cells)`."""
    if laid[0]:
        return _in_kernels(laid, like.device, wide(like.dtype))
    _check_axes("alibi", grids)
    updates, sensors = _planned_places(grids, (), like.device, wide(like.dtype))
    check_limit(
        "the number of entries in a position bias", len(updates) * len(sensors), MAX_TABLE_ENTRIES
    )
    return ((updates[:, None] - sensors).norm(dim=-1)[None],)


def alibi_by_pair(grids: Grids, slopes: Tensor) -> ByPair:
    _check_axes("alibi", grids)
    updates, sensors = _planned_places(grids, (), slopes.device, slopes.dtype)
    axes = list(zip(updates.unbind(1), sensors.unbind(1), strict=True))

    def by_pair(h: Any, i: Any, j: Any) -> Any:
        squares: Any = sum([(own[i] - theirs[j]) ** 2 for own, theirs in axes])
        return -slopes[h] * squares.sqrt()

    return by_pair


def edge_distances(form: Form, grids: Grids, causal: Axes, like: Tensor) -> Tensor:
    """`(edges,)`, with 0 on those of global tokens."""
    _check_axes("alibi", grids)
    updates, sensors = _planned_places(grids, causal, like.device, wide(like.dtype))
    sensor, update = (node - (form.updates - len(updates)) for node in form.edge_list(like.device))
    distances = (updates[update.clamp(min=0)] - sensors[sensor.clamp(min=0)]).norm(dim=-1)
    return torch.where((sensor >= 0) & (update >= 0), distances, 0)


def _check_axes(what: str, grids: Grids) -> None:
    if len(grids[0]) != len(grids[1]):
        raise InputError(
            f"{what} needs x and context on grids with the same axes, got {by(grids[0])} and "
            f"{by(grids[1])}"
        )


def _places(
    grids: Grids, masks: Masks, causal: Axes, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The middles of the update cells and of the sensors, each `(batch or 1, cells, axes)`.

    The box of the real sensors is stretched over that of the real update cells. On a causal axis
    the two keep their steps, and end together.
    """
    dtype = torch.float32 if device.type == "mps" else torch.float64
    cells, sizes = [], []
    for grid, mask in zip(grids, masks, strict=True):
        box = box_of(grid, mask, device)
        lines = [torch.arange(size, dtype=dtype, device=device) for size in grid]
        whole = torch.stack(torch.meshgrid(lines, indexing="ij"), dim=-1).flatten(0, -2)
        cells.append(whole - box.start[:, None])
        sizes.append(box.size[:, None].to(dtype))
    in_step = torch.tensor([axis in causal for axis in range(len(grids[0]))], device=device)
    return (
        torch.where(in_step, cells[0] + sizes[1] - sizes[0], cells[0]),
        torch.where(in_step, cells[1], (cells[1] + 0.5) * (sizes[0] / sizes[1]) - 0.5),
    )


def _turns(places: Tensor, leaders: int, pairs: int) -> Tensor:
    """`(2, batch or 1, 1, nodes, pairs)`: the cosine and the sine for each pair of channels."""
    axes = places.shape[-1]
    each = pairs // axes
    number = torch.arange(each, dtype=places.dtype, device=places.device)
    angles = (places[..., None] * ROPE_BASE ** (-number / (each * axes))).flatten(2)
    angles = F.pad(angles, (0, pairs - each * axes, leaders, 0))[:, None]
    return torch.stack([angles.cos(), angles.sin()])


def _turned(x: Tensor, turns: Tensor) -> Tensor:
    cos, sin, dim = turns[0], turns[1], x.shape[-1]
    even, odd = x[..., 0 : dim - 1 : 2], x[..., 1::2]
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    turned = turned.flatten(-2).to(x.dtype)
    return torch.cat([turned, x[..., -1:]], dim=-1) if dim % 2 else turned


@planned
def _planned_places(
    grids: Grids, causal: Axes, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    places = _places(grids, (None, None), causal, torch.device("cpu"))
    return tuple(own[0].to(device, dtype) for own in places)


@planned
def _planned_turns(
    grids: Grids, causal: Axes, leaders: int, pairs: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """Those of the update nodes, and then those of the sensors if they differ."""
    places = _places(grids, (None, None), causal, torch.device("cpu"))
    places = places[:1] if grids[0] == grids[1] else places  # type: ignore[assignment]
    return tuple(_turns(own, leaders, pairs).to(device, dtype) for own in places)


@planned
def _in_kernels(laid: Laid, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    offsets = [
        own.slides[:, None, None] + coordinates(kernel.sensor) - coordinates(kernel.update)[:, None]
        for kernel, own in zip(tables.decode(laid[0]).kernels, tables.tiles(laid), strict=True)
    ]
    return tuple(torch.from_numpy(own).to(device, dtype).norm(dim=-1) for own in offsets)
