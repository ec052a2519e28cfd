"""The index tables of patterns, planned once for each grid and device."""

import json
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphattn.core.tensors.caching import cached, planned
from graphattn.patterns import Pattern, offsets, tiling
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_grid, check_limit
from graphattn.patterns.shape import Ints

Laid = tuple[str, tuple[int, ...], tuple[int, ...], int]
"""A pattern, its update grid, its sensor grid and the number of global tokens.

The pattern is JSON, or "" when every node hears every node. Such a plain tuple is a cache key and a
constant to `torch.compile`, which a named one is not.
"""


class Group(NamedTuple):
    """The tiles of one kind of kernel. Absent cells are −1."""

    update: Tensor
    """`(tiles, update cells)` node numbers."""
    sensor: Tensor
    """`(tiles, global tokens + sensor cells)`; after `(batch or 1, heads or 1)` if chosen."""
    variant: Tensor | None = None
    """`(tiles,)`: which bias each tile takes, where the bias depends on how far it slid."""


@cached
def decode(pattern: str) -> Pattern:
    return Pattern.from_dict(json.loads(pattern))


@cached
def tiles(laid: Laid) -> tuple[tiling.Tiles, ...]:
    """The tiles of each kernel, before the global tokens."""
    pattern, grid, sensor_grid, _ = laid
    if pattern:
        return tiling.tile(decode(pattern), grid, sensor_grid)
    update, sensor = (np.arange(math.prod(check_grid(g)))[None] for g in (grid, sensor_grid))
    still = np.zeros((1, len(grid)), np.int64)
    return (tiling.Tiles(update, sensor, still, np.zeros(1, np.int64)),)


@cached
def kernel_shapes(laid: Laid) -> tuple[tuple[int, int, int], ...]:
    """Each kernel's variants, update cells and sensor cells. Refuses a grid that does not fit."""
    return tuple((len(t.slides), t.update.shape[1], t.sensor.shape[1]) for t in tiles(laid))


@cached
def causal_axes(pattern: str) -> tuple[int, ...]:
    return tiling.causal_axes(decode(pattern)) if pattern else ()


@cached
def is_uniform(pattern: str) -> bool:
    """Whether padding leaves its edges among the real cells as they are without it."""
    return not pattern or tiling.is_uniform(decode(pattern))


@cached
def longest_row(laid: Laid) -> int:
    """No tile has more sensors."""
    return _sensors(laid) if laid[3] else max(own.sensor.shape[1] for own in tiles(laid))


@cached
def edge_count(laid: Laid) -> int:
    tables = _node_tables(laid)
    return sum(int((update >= 0).sum(1) @ (sensor >= 0).sum(1)) for update, sensor, _ in tables)


@cached
def loops(laid: Laid) -> bool:
    """Whether every node hears itself."""
    nodes = math.prod(laid[1])
    for own in tiles(laid):
        tile = np.arange(len(own.update))[:, None] * nodes
        heard = (tile + own.sensor)[own.sensor >= 0]
        if not np.isin((tile + own.update)[own.update >= 0], heard).all():
            return False
    return True


@planned
def groups(laid: Laid, device: torch.device) -> tuple[Group, ...]:
    """One group for each kernel, and a last one for what the global tokens hear."""
    tables = _node_tables(laid)
    return tuple(Group(*(torch.from_numpy(t).to(device) for t in group)) for group in tables)


@planned
def slot_of_node(laid: Laid, device: torch.device) -> Tensor:
    """Where each node stands in the groups' update tables, flattened and joined."""
    nodes = np.concatenate([update.ravel() for update, _, _ in _node_tables(laid)])
    slots = np.empty(nodes[nodes >= 0].size, dtype=np.int64)
    slots[nodes[nodes >= 0]] = np.flatnonzero(nodes >= 0)
    return torch.from_numpy(slots).to(device)


@planned
def edge_table(laid: Laid, device: torch.device) -> Tensor:
    """`(4, edges)`: each edge's sensor, its update, its place in the groups' flattened biases, and
    its place in their flattened `(tiles, update cells, sensor cells)`.
    """
    return torch.from_numpy(_edge_table(laid)).to(device)


@planned
def edge_numbers(laid: Laid, device: torch.device) -> tuple[Tensor, ...]:
    """For each group, `(tiles, update cells, sensor cells)`: the edge there, or −1."""
    shapes = [(*update.shape, sensor.shape[1]) for update, sensor, _ in _node_tables(laid)]
    sizes, slots = [math.prod(shape) for shape in shapes], _edge_table(laid)[3]
    numbers = np.full(sum(sizes), -1, dtype=np.int64)
    numbers[slots] = np.arange(len(slots))
    parts = torch.from_numpy(numbers).to(device).split(sizes)
    return tuple(part.view(shape) for part, shape in zip(parts, shapes, strict=True))


@planned
def edge_places(laid: Laid, device: torch.device) -> tuple[Tensor, ...]:
    """Where the edges stand in `edge_table`, without listing them: each update node's first, and
    then for each group `(tiles, sensor cells)`, how far behind that each sensor's is.
    """
    degrees, ranks = np.zeros(laid[3] + math.prod(laid[1]), np.int64), []
    for update, sensor, _ in _node_tables(laid):
        heard = (sensor >= 0).sum(1, keepdims=True)
        degrees[update[update >= 0]] = np.broadcast_to(heard, update.shape)[update >= 0]
        ranks.append(sensor.argsort(1).argsort(1) - (sensor.shape[1] - heard))
    return tuple(torch.from_numpy(t).to(device) for t in (degrees.cumsum() - degrees, *ranks))


@planned
def offset_index(laid: Laid, device: torch.device) -> tuple[Tensor, ...]:
    """For each kernel, `(variants, update cells, sensor cells)` places in its table of offsets."""
    pattern = decode(laid[0])
    return tuple(
        torch.from_numpy(offsets.table_index(kernel, pattern.border, own.slides)).to(device)
        for kernel, own in zip(pattern.kernels, tiles(laid), strict=True)
    )


def _edge_table(laid: Laid) -> Ints:
    columns, bias_start, slot_start = [], 0, 0
    for update, sensor, variant in _node_tables(laid):
        pairs = update.shape[1] * sensor.shape[1]
        check_limit("the number of edges in an edge list", len(update) * pairs, MAX_TABLE_ENTRIES)
        tile, row, column = np.nonzero((update >= 0)[:, :, None] & (sensor >= 0)[:, None, :])
        pair = row * sensor.shape[1] + column
        places = bias_start + variant[tile] * pairs + pair, slot_start + tile * pairs + pair
        columns.append(np.stack([sensor[tile, column], update[tile, row], *places]))
        bias_start += (variant.max(initial=0) + 1) * pairs
        slot_start += len(update) * pairs
    table = np.concatenate(columns, axis=1)
    sensors = _sensors(laid)
    return table.take(np.argsort(table[1] * sensors + table[0], kind="stable"), axis=1)


def _sensors(laid: Laid) -> int:
    _, _, sensor_grid, global_tokens = laid
    return global_tokens + math.prod(sensor_grid)


def _node_tables(laid: Laid) -> list[tuple[Ints, Ints, Ints]]:
    if not (count := laid[3]):
        return [(t.update, t.sensor, t.variant) for t in tiles(laid)]
    leaders = np.arange(count)[None]
    tables = []
    for t in tiles(laid):
        update, sensor = (np.where(c < 0, c, c + count) for c in (t.update, t.sensor))
        tables.append((update, np.hstack([leaders.repeat(len(sensor), 0), sensor]), t.variant))
    if causal_axes(laid[0]):  # they are sinks, each of which hears those up to itself
        earlier = np.where(leaders <= leaders.T, leaders, tiling.ABSENT)
        return [*tables, (leaders.T.copy(), earlier, np.zeros(count, np.int64))]
    everyone = np.arange(_sensors(laid))[None]
    return [*tables, (leaders, everyone, np.zeros(1, np.int64))]
