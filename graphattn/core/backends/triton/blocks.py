"""A pattern as blocks for a GPU's tensor cores, which multiply at least 16 rows by 16 columns.

The nodes of one side are seated in *blocks* of neighbours. Each block has a list of *partners*:
the nodes of the other side that share an edge with any of its own. Both sides get such a plan, so
that a kernel can finish every sum in the block that owns it.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.tables import Laid
from graphattn.core.tensors.caching import cached, planned
from graphattn.patterns import Pattern
from graphattn.patterns.shape import Ints, coordinates
from graphattn.patterns.tiling import sensor_steps

SIZES = (16, 32, 64)
_MOST_MERGED_CELLS = 8
"""Tiles with more update cells are blocks as they are; smaller ones merge into boxes."""
_CPU = torch.device("cpu")


class Walk(NamedTuple):
    """The blocks of one side, and their lists. The lists start with `(batch or 1, heads or 1)`."""

    own: Tensor
    """`(blocks, seats)` nodes, with −1 for an empty seat."""
    begin: Tensor
    """Where each block's entries begin."""
    end: Tensor
    partners: Tensor
    """Each entry's node, or −1."""
    bits: Tensor | None
    """For each entry, a bit for each seat that has an edge with it. None if all have."""
    columns: int
    """How many partners a kernel takes in one step."""
    skewed: bool = False
    """Whether some lists may be far longer than the rest. If so, the lists lie in order."""
    cells: Tensor | None = None
    """`(tiles, cells)` nodes, if each of `partners` is the number of a whole tile."""
    numbers: Tensor | None = None
    """`(entries, seats)`: where each edge among the pairs has its value. Or one column for all."""


class _Lists(NamedTuple):
    own: Ints
    place: Ints
    """Each node's place in the flattened `own`."""
    keys: Ints
    """Each entry's block × the number of the other side's nodes + its partner, in rising order."""
    bits: Ints


@planned
def walk(laid: Laid, by_sensor: bool, numbered: str, device: torch.device) -> Walk:
    """The pairs are `numbered` by their `"edge"`, by their place in the `"bias"`, or not (`""`)."""
    seats, columns = shape(laid[0], by_sensor)
    nodes, others = _sizes(laid, by_sensor)
    if not (laid[0] or numbered):  # all blocks share one list
        own, _ = _seated(np.zeros(nodes, np.int64), seats)
        begin, end = np.zeros(len(own), np.int64), np.full(len(own), others)
        partners, bits = np.arange(others), None
    else:
        own, _, keys, words = _lists(laid, by_sensor)
        starts = np.searchsorted(keys, np.arange(len(own) + 1) * others)
        begin, end, partners = starts[:-1], starts[1:], keys % others
        bits = torch.tensor(words)[None, None].to(
            device, torch.int32 if seats <= 32 else torch.long
        )
    numbers = None
    if numbered:
        table, slots = np.zeros(len(partners) * seats, np.int32), _slots(laid, by_sensor)
        table[slots] = np.arange(len(slots)) if numbered == "edge" else _bias_places(laid)
        numbers = torch.from_numpy(table).view(-1, seats).to(device)
    return Walk(
        torch.tensor(own).to(device, torch.int32),
        torch.tensor(begin)[None, None].to(device),
        torch.tensor(end)[None, None].to(device),
        torch.tensor(partners)[None, None].to(device, torch.int32),
        bits,
        columns,
        skewed=bool(laid[0] and laid[3]),
        numbers=numbers,
    )


@planned
def slot_of_edge(laid: Laid, device: torch.device) -> Tensor:
    """Where each edge stands in the update side's flattened `(entries, seats)`."""
    return torch.from_numpy(_slots(laid, False)).to(device)


@planned
def slots_of_bias(laid: Laid, heads: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The slots that take a bias, sorted by its place, and where each head's and place's begin."""
    places = _bias_places(laid)
    order = np.argsort(places, kind="stable")[: (places < _bias_size(laid)).sum()]
    counts = np.bincount(places[order], minlength=_bias_size(laid))
    starts = np.concatenate([[0], np.tile(counts, heads).cumsum()])
    slots = _slots(laid, False)[order]
    return torch.from_numpy(slots).to(device), torch.from_numpy(starts).to(device)


def fill(laid: Laid, by_sensor: bool) -> float:
    """The share of edges among all the pairs that a kernel multiplies."""
    found = walk(laid, by_sensor, "", _CPU)
    steps = int((-((found.begin - found.end) // found.columns)).sum())
    return tables.edge_count(laid) / max(steps * found.own.shape[1] * found.columns, 1)


@cached
def shape(pattern: str, by_sensor: bool) -> tuple[int, int]:
    """A block's seats and a step's partners. Kernels compile for them, so no grid has a say."""
    if not pattern:
        return SIZES[-1], SIZES[-1]
    kernels = tables.decode(pattern).kernels
    updates, sensors = max(len(k.update) for k in kernels), max(len(k.sensor) for k in kernels)
    if _merges(tables.decode(pattern)):  # a box of under half the sensors' size stays a third full
        seats = _largest(size for size in SIZES if 5 * size <= 2 * sensors)
        return seats, seats
    return _snug(updates, 1.35), _snug(updates if by_sensor else sensors, 1.35)


def _snug(count: int, waste: float) -> int:
    """The largest size whose whole blocks hold `count` in at most `waste` times its room."""
    return _largest(size for size in SIZES if count + -count % size <= waste * count)


def _largest(sizes: Iterable[int]) -> int:
    return max(sizes, default=SIZES[0])


def _merges(pattern: Pattern) -> bool:
    return min(len(kernel.update) for kernel in pattern.kernels) <= _MOST_MERGED_CELLS


def _sizes(laid: Laid, by_sensor: bool) -> tuple[int, int]:
    """How many nodes this side has, and the other."""
    updates, sensors = (laid[3] + math.prod(grid) for grid in laid[1:3])
    return (sensors, updates) if by_sensor else (updates, sensors)


@cached
def _lists(laid: Laid, by_sensor: bool) -> _Lists:
    tries = [_listed(laid, by_sensor, labels) for labels in _labellings(laid, by_sensor)]
    return min(tries, key=lambda lists: len(lists.keys))


def _listed(laid: Laid, by_sensor: bool, labels: Ints) -> _Lists:
    seats, others = shape(laid[0], by_sensor)[0], _sizes(laid, by_sensor)[1]
    own, place = _seated(np.concatenate([np.full(laid[3], -1), labels]), seats)
    all_keys, all_bits = [], []
    for update, sensor, _ in tables.groups(laid, _CPU):
        mine, theirs = (t.numpy() for t in ((sensor, update) if by_sensor else (update, sensor)))
        tile, cell = np.nonzero(mine >= 0)
        block, seat = np.divmod(place[mine[tile, cell]], seats)
        keys, bits = _merged(tile * len(own) + block, 1 << seat)
        tile, block = np.divmod(keys, len(own))
        entry, cell = np.nonzero((theirs >= 0)[tile])
        all_keys.append(block[entry] * others + theirs[tile[entry], cell])
        all_bits.append(bits[entry])
    return _Lists(own, place, *_merged(np.concatenate(all_keys), np.concatenate(all_bits)))


def _labellings(laid: Laid, by_sensor: bool) -> list[Ints]:
    """The ways to seat a side that are worth a try. Cells with one label are to share blocks."""
    pattern, grid = laid[0], laid[2] if by_sensor else laid[1]
    if not pattern:
        return [np.zeros(math.prod(grid), np.int64)]
    boxes = _boxes(tables.decode(pattern), grid, shape(pattern, by_sensor)[0])
    if _merges(tables.decode(pattern)):
        return [boxes]
    # A sensor goes with the first tile that hears it, so that few tiles hear each block.
    tile, first = np.full(math.prod(grid), np.iinfo(np.int64).max), 0
    for tiles in tables.tiles(laid):
        cells = tiles.sensor if by_sensor else tiles.update
        np.minimum.at(tile, cells[cells >= 0], first + np.nonzero(cells >= 0)[0])
        first += len(cells)
    return [tile, boxes] if by_sensor else [tile]


def _boxes(pattern: Pattern, grid: tuple[int, ...], seats: int) -> Ints:
    """Each cell's box. Boxes are spread as the sensors are, and shaped to share most of them."""
    steps = np.gcd.reduce([sensor_steps(kernel) for kernel in pattern.kernels])
    reach = np.max([np.ptp(coordinates(k.sensor), axis=0) for k in pattern.kernels], 0) // steps
    sides = np.ones(len(grid), np.int64)
    while sides.prod() < seats:
        growth = np.where(sides * steps < grid, (2 * sides + reach) / (sides + reach), np.inf)
        sides[len(grid) - 1 - growth[::-1].argmin()] *= 2
    inner, phase = np.divmod(np.indices(grid).reshape(len(grid), -1), steps[:, None])
    digits = np.concatenate([inner // sides[:, None], phase])
    return np.asarray(np.ravel_multi_index(digits, digits.max(1) + 1))


def _seated(labels: Ints, seats: int) -> tuple[Ints, Ints]:
    """The `(blocks, seats)` table in which each label begins a block, and each node's place."""
    order = np.argsort(labels, kind="stable")
    counts = np.unique(labels, return_counts=True)[1]
    empty = -counts % seats
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) + np.repeat(empty.cumsum() - empty, counts)
    own = np.full(len(order) + empty.sum(), -1)
    own[place] = np.arange(len(order))
    return own.reshape(-1, seats), place


def _merged(keys: Ints, bits: Ints) -> tuple[Ints, Ints]:
    """Each key once, in rising order, with all its bits."""
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return keys[order[firsts]], np.bitwise_or.reduceat(bits[order], firsts)


def _slots(laid: Laid, by_sensor: bool) -> Ints:
    lists, (sensor, update) = _lists(laid, by_sensor), tables.edge_table(laid, _CPU)[:2].numpy()
    mine, theirs = (sensor, update) if by_sensor else (update, sensor)
    block, seat = np.divmod(lists.place[mine], lists.own.shape[1])
    entry = np.searchsorted(lists.keys, block * _sizes(laid, by_sensor)[1] + theirs)
    return np.asarray(entry * lists.own.shape[1] + seat)


def _bias_places(laid: Laid) -> Ints:
    """Each edge's place in the kernels' flattened biases; just past them for a global query's."""
    places: Ints = tables.edge_table(laid, _CPU)[2].numpy()
    return np.minimum(places, _bias_size(laid))


def _bias_size(laid: Laid) -> int:
    shapes = tables.kernel_shapes(laid)
    return sum(variants * rows * (laid[3] + columns) for variants, rows, columns in shapes)
