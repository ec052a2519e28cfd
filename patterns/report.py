"""What a pattern does on a grid: how far and how fast it spreads information, and at what cost."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from graphattn.errors import by, counted
from graphattn.patterns.art import Cell
from graphattn.patterns.lattice import period
from graphattn.patterns.limits import check_grid, check_limit
from graphattn.patterns.pattern import Pattern
from graphattn.patterns.shape import Ints
from graphattn.patterns.tiling import ABSENT, Tiles, tile

MAX_CELLS = 2**15
MAX_SENSORS = 2**21
_WORD = 64


@dataclass(frozen=True)
class Report:
    """Exact figures for one pattern, repeated in every layer, on one grid. It prints as a table.

    A cell keeps what it has heard, as it does through a residual connection.

    Attributes:
        grid: The size of each axis.
        kernels: How many copies of the kernels lie on the grid, clipped ones included.
        edges: How many pairs of a sensor and an update cell there are.
        multiply_adds: Those of dot-product attention for one channel: two an edge, for the score
            and for the sum. The projections are not counted.
        components: How many parts of the grid have no edge between them.
        layers_to_hear_all: After how many layers every cell has heard every other; None if never.
        receptive_field: Item `n` is how many cells the central cell has heard after `n` layers,
            itself included. It ends where the field stops growing.
        times_sensed: For each number of kernels, how many cells are sensed by that many.

    Examples:
        >>> from graphattn.patterns import window
        >>> report = window(7).report((14, 21))
        >>> report.components, report.layers_to_hear_all, report.receptive_field
        (6, None, (1, 49))
    """

    grid: tuple[int, ...]
    kernels: int
    edges: int
    multiply_adds: int
    components: int
    layers_to_hear_all: int | None
    receptive_field: tuple[int, ...]
    times_sensed: dict[int, int]

    def __str__(self) -> str:
        cells, layers = math.prod(self.grid), self.layers_to_hear_all
        connected = "yes" if layers is not None else "one way only"
        if self.components > 1:
            connected = f"no: {self.components:,} separate parts"
        share = f"{100 * self.edges / cells**2:.3g}% of full attention"
        rows = {
            "grid": f"{by(self.grid)}, covered by {counted(self.kernels, 'kernel')}",
            "edges": f"{self.edges:,} ({self.edges / cells:.1f} a cell, {share})",
            "multiply-adds": f"{self.multiply_adds:,} a channel",
            "connected": connected,
            "all hear all": "never" if layers is None else f"after {counted(layers, 'layer')}",
            "receptive field": _describe_field(self.receptive_field),
            "cells are sensed": _describe_sensing(self.times_sensed),
        }
        return "\n".join(f"{name:<18}{value}" for name, value in rows.items())


def make_report(pattern: Pattern, grid: int | Sequence[int]) -> Report:
    sizes = check_grid(grid, pattern.ndim)
    cells, remedy = math.prod(sizes), f"use a grid smaller than {by(sizes)}"
    check_limit("the number of cells in a report", cells, MAX_CELLS, remedy)
    per_cell = sum(len(k.sensor) for k in pattern.kernels) / sum(
        len(k.update) for k in pattern.kernels
    )
    check_limit(
        "the number of sensors, over all kernels, in a report",
        round(cells * per_cell),
        MAX_SENSORS,
        remedy,
    )
    tiling = tile(pattern, sizes)
    graph = _through_kernels(tiling, cells)
    centre = int(np.ravel_multi_index([size // 2 for size in sizes], sizes))
    to_centre = _layers_from(graph.reverse(copy=False), centre, cells)
    from_centre = _layers_from(graph, centre, cells)

    layers = None
    if len(to_centre) == len(from_centre) == cells:
        by_centre = np.array([to_centre[cell] for cell in range(cells)]) + max(from_centre.values())
        layers = _diameter(tiling, _distinct_cells(pattern, sizes), by_centre)
    edges = sum(int((t.update != ABSENT).sum(1) @ (t.sensor != ABSENT).sum(1)) for t in tiling)
    sensed = sum(np.bincount(t.sensor[t.sensor != ABSENT], minlength=cells) for t in tiling)
    return Report(
        grid=sizes,
        kernels=sum(len(tiles.update) for tiles in tiling),
        edges=edges,
        multiply_adds=2 * edges,
        components=nx.number_weakly_connected_components(graph),
        layers_to_hear_all=layers,
        receptive_field=tuple(itertools.accumulate(np.bincount([*to_centre.values()]).tolist())),
        times_sensed=dict(sorted(Counter(np.asarray(sensed).tolist()).items())),
    )


def _through_kernels(tiling: Sequence[Tiles], cells: int) -> nx.DiGraph:
    """Edges sensor → kernel → update cell: the same paths as the real graph, on far fewer edges."""
    graph = nx.DiGraph()
    graph.add_nodes_from(range(cells))
    rows = (row for t in tiling for row in zip(t.sensor.tolist(), t.update.tolist(), strict=True))
    for kernel, (sensors, updates) in enumerate(rows, start=cells):
        graph.add_edges_from((cell, kernel) for cell in sensors if cell != ABSENT)
        if kernel in graph:  # one whose sensors are all clipped joins nothing
            graph.add_edges_from((kernel, cell) for cell in updates if cell != ABSENT)
    return graph


def _layers_from(graph: nx.DiGraph, cell: int, cells: int) -> dict[int, int]:
    steps = nx.single_source_shortest_path_length(graph, cell)
    return {node: count // 2 for node, count in steps.items() if node < cells}


def _distinct_cells(pattern: Pattern, grid: Cell) -> Ints:
    """Enough cells to stand for all: along an axis that wraps, one period is like any other."""
    spans = [
        slice(period(pattern.lattice, axis) if border == "wrap" else None)
        for axis, border in enumerate(pattern.border)
    ]
    return np.arange(math.prod(grid)).reshape(grid)[tuple(spans)].ravel()


def _diameter(tiling: Sequence[Tiles], sources: Ints, at_most: Ints) -> int:
    """The most layers that a source needs to reach all cells, given an upper bound for each cell.

    `networkx.diameter` would search from every cell in turn. Here the bounds rule most out.
    """
    sources = sources[np.argsort(-at_most[sources], kind="stable")]
    longest = 0
    for start in range(0, len(sources), _WORD):
        if at_most[sources[start]] <= longest:
            break
        batch = sources[start : start + _WORD]
        longest = max(longest, _layers_to_spread(tiling, batch, len(at_most)))
    return longest


def _layers_to_spread(tiling: Sequence[Tiles], sources: Ints, cells: int) -> int:
    """A breadth-first search from up to 64 cells at once, with one bit for each."""
    heard = np.zeros(cells + 1, dtype=np.uint64)  # `ABSENT` reads the spare last word
    heard[sources] = np.uint64(1) << np.arange(len(sources), dtype=np.uint64)
    everything = np.bitwise_or.reduce(heard)
    tables = [(t.sensor.T.copy(), t.update.T.copy()) for t in tiling]
    layers = 0
    while heard[:-1].min() != everything:
        news = [np.bitwise_or.reduce(heard[sensor]) for sensor, _ in tables]
        for (_, update), bits in zip(tables, news, strict=True):
            heard[update] |= bits
        heard[ABSENT] = 0
        layers += 1
    return layers


def _describe_field(field: Sequence[int]) -> str:
    last = len(field) - 1
    if not last:
        return "the central cell hears no other"
    layers = sorted({min(n, last) for n in (1, 2, 4, last)})
    first = f"{field[1]:,} cells after 1 layer"
    return ", ".join([first, *(f"{field[n]:,} after {n:,}" for n in layers[1:])])


def _describe_sensing(times: dict[int, int]) -> str:
    usual, cells = max(times, key=lambda count: times[count]), sum(times.values())
    if len(times) == 1:
        return f"by {counted(usual, 'kernel')} each"
    shown = times if len(times) <= 3 else [usual]
    shares = ", ".join(f"{100 * times[count] / cells:.3g}% by {count:,}" for count in shown)
    return f"by {min(times):,} to {counted(max(times), 'kernel')}: {shares}"
