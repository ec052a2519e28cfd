"""The index tables of tile graphs, planned once for each pattern, grid and device.

A pattern is passed as its JSON text, and as "" for full attention: a plain string is a cache key,
a constant to `torch.compile` and a valid argument of a custom op.
"""

import functools
import json
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphattn.graphs.caching import CACHE_SIZE, constant, planned
from graphattn.patterns import Pattern, offsets, tiling
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_limit
from graphattn.patterns.shape import Ints

Grid = tuple[int, ...]


class Group(NamedTuple):
    """The tiles of one kind of kernel. Absent cells are −1."""

    update: Tensor
    """`(tiles, update cells)` node numbers."""
    sensor: Tensor
    """`(tiles, global tokens + sensor cells)` node numbers."""
    variant: Tensor
    """`(tiles,)`: which bias each tile takes, where the bias depends on how far it slid."""


class GroupShape(NamedTuple):
    """The sizes of a group's bias, less the heads and the global tokens."""

    variants: int
    updates: int
    sensors: int


@functools.lru_cache(CACHE_SIZE)
def decode(pattern: str) -> Pattern:
    return Pattern.from_dict(json.loads(pattern))


@functools.lru_cache(CACHE_SIZE)
def _tiles(pattern: str, grid: Grid) -> tuple[tiling.Tiles, ...]:
    if pattern:
        return tiling.tile(decode(pattern), grid)
    everyone = np.arange(math.prod(grid))[None]
    still = np.zeros((1, len(grid)), np.int64)
    return (tiling.Tiles(everyone, everyone, still, np.zeros(1, np.int64)),)


@constant
def kernel_shapes(pattern: str, grid: Grid) -> tuple[tuple[int, int, int], ...]:
    """The fields of a `GroupShape` for each kernel. Refuses a grid that the pattern cannot fit."""
    tiles = _tiles(pattern, grid)
    return tuple((len(t.slides), t.update.shape[1], t.sensor.shape[1]) for t in tiles)


@planned
def groups(pattern: str, grid: Grid, global_tokens: int, device: torch.device) -> tuple[Group, ...]:
    """One group for each kernel, and a last one for the global tokens, which hear everything."""
    tables = _node_tables(pattern, grid, global_tokens)
    return tuple(Group(*(torch.from_numpy(t).to(device) for t in group)) for group in tables)


@planned
def slot_of_node(pattern: str, grid: Grid, global_tokens: int, device: torch.device) -> Tensor:
    """Where each node stands in the groups' update tables, flattened and joined."""
    tables = _node_tables(pattern, grid, global_tokens)
    nodes = np.concatenate([update.ravel() for update, _, _ in tables])
    slots = np.empty(global_tokens + math.prod(grid), dtype=np.int64)
    slots[nodes[nodes >= 0]] = np.flatnonzero(nodes >= 0)
    return torch.from_numpy(slots).to(device)


@planned
def edge_table(pattern: str, grid: Grid, global_tokens: int, device: torch.device) -> Tensor:
    """`(3, edges)`: the sensor, the update, and the place in the groups' flattened biases."""
    columns, start = [], 0
    for update, sensor, variant in _node_tables(pattern, grid, global_tokens):
        pairs = update.shape[1] * sensor.shape[1]
        check_limit("the number of edges in an edge list", len(update) * pairs, MAX_TABLE_ENTRIES)
        tile, row, column = np.nonzero((update >= 0)[:, :, None] & (sensor >= 0)[:, None, :])
        place = start + variant[tile] * pairs + row * sensor.shape[1] + column
        columns.append(np.stack([sensor[tile, column], update[tile, row], place]))
        start += (variant.max(initial=0) + 1) * pairs
    table = np.concatenate(columns, axis=1)
    order = np.argsort(table[1] * (global_tokens + math.prod(grid)) + table[0], kind="stable")
    return torch.from_numpy(table.take(order, axis=1)).to(device)


@planned
def offset_index(pattern: str, grid: Grid, device: torch.device) -> tuple[Tensor, ...]:
    """For each kernel, `(variants, update cells, sensor cells)` places in its table of offsets."""
    if pattern:
        decoded = decode(pattern)
        indices = [
            offsets.table_index(kernel, decoded.border, tiles.slides)
            for kernel, tiles in zip(decoded.kernels, _tiles(pattern, grid), strict=True)
        ]
    else:
        extent = tuple(2 * size - 1 for size in grid)
        place = np.ravel_multi_index(tuple(np.indices(grid)), extent).ravel()
        indices = [(place - place[:, None] + math.prod(extent) // 2)[None]]
    return tuple(torch.from_numpy(index).to(device) for index in indices)


def _node_tables(pattern: str, grid: Grid, global_tokens: int) -> list[tuple[Ints, Ints, Ints]]:
    tiles = _tiles(pattern, grid)
    if not global_tokens:
        return [(t.update, t.sensor, t.variant) for t in tiles]
    leaders = np.arange(global_tokens)[None]
    tables = []
    for t in tiles:
        update, sensor = (np.where(c < 0, c, c + global_tokens) for c in (t.update, t.sensor))
        tables.append((update, np.hstack([leaders.repeat(len(sensor), 0), sensor]), t.variant))
    everyone = np.arange(global_tokens + math.prod(grid))[None]
    return [*tables, (leaders, everyone, np.zeros(1, np.int64))]
