"""Learned position bias for `dot`: by pair of cells, or by relative offset."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graphattn.errors import InputError, by
from graphattn.graphs import tables
from graphattn.graphs.numerics import resample, resample_pairs
from graphattn.graphs.tiles import TileGraph
from graphattn.patterns import Pattern, offsets
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_limit

KINDS = ("pair", "relative")


def _table(*shape: int) -> nn.Parameter:
    check_limit("the number of entries in a position bias", math.prod(shape), MAX_TABLE_ENTRIES)
    return nn.Parameter(torch.empty(shape).normal_(std=0.02))


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.flatten(1).index_select(1, index.flatten()).view(len(table), *index.shape)


class PatternBias(nn.Module):
    """A table for each kernel of a pattern. Neither kind depends on the grid."""

    def __init__(self, kind: str, heads: int, pattern: Pattern) -> None:
        super().__init__()
        self.kind = kind
        self.tables = nn.ParameterList(
            _table(heads, len(kernel.update), len(kernel.sensor))
            if kind == "pair"
            else _table(heads, *offsets.table_shape(kernel, pattern.border))
            for kernel in pattern.kernels
        )

    def forward(self, graph: TileGraph) -> list[Tensor]:
        if self.kind == "pair":
            return list(self.tables)
        indices = tables.offset_index(graph.pattern, graph.grid, self.tables[0].device)
        return [_look_up(table, index) for table, index in zip(self.tables, indices, strict=True)]


class FullBias(nn.Module):
    """The table of full attention, made for one grid and resampled for others."""

    def __init__(self, kind: str, heads: int, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.kind, self.grid = kind, grid
        cells = math.prod(grid)
        self.table = _table(heads, *((cells, cells) if kind == "pair" else _offsets(grid)))

    def tables_for(self, grid: Sequence[int]) -> dict[str, Tensor]:
        """The parameters that a bias made for `grid` would hold."""
        if len(grid) != len(self.grid):
            raise InputError(
                f"the position bias is for a {by(self.grid)} grid, so it needs a "
                f"{len(self.grid)}-D grid, got {by(grid)}"
            )
        entries = len(self.table) * math.prod(grid) ** 2
        remedy = f"use a grid smaller than {by(grid)}, a pattern, or no bias"
        check_limit(
            "the number of entries in a position bias", entries, 8 * MAX_TABLE_ENTRIES, remedy
        )
        if self.kind == "pair":
            return {"table": resample_pairs(self.table, self.grid, grid)}
        table = resample(self.table.flatten(1), _offsets(self.grid), _offsets(grid))
        return {"table": table.unflatten(1, _offsets(grid))}

    def forward(self, graph: TileGraph) -> list[Tensor]:
        table = self.tables_for(graph.grid)["table"]
        if self.kind == "pair":
            return [table]
        return [_look_up(table, tables.offset_index("", graph.grid, table.device)[0])]


def _offsets(grid: Sequence[int]) -> tuple[int, ...]:
    return tuple(2 * size - 1 for size in grid)
