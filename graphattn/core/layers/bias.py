"""Learned position bias: by pair of cells, or by relative offset."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Grid
from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.resampling import resample, resample_pairs
from graphattn.errors import InputError, by
from graphattn.patterns import Pattern, offsets
from graphattn.patterns.limits import MAX_TABLE_ENTRIES, check_limit

KINDS = ("pair", "relative")

ByPair = Callable[[Any, Any, Any], Any]
"""The bias of a head, a query's cell and a key's cell, as a `score_mod` computes it."""


class LearnedBias(nn.Module):
    """Called with a graph's form and the grid, it returns a table for each kernel."""

    def __init__(self, kind: str, pattern: str) -> None:
        super().__init__()
        self.kind, self.pattern = kind, pattern

    def reset_parameters(self) -> None:
        for table in self.parameters():
            nn.init.normal_(table, std=0.02)

    def fits(self, form: Form) -> bool:
        return form.pattern == self.pattern


class PatternBias(LearnedBias):
    """A table for each kernel of a pattern. Neither kind depends on the grid."""

    def __init__(self, kind: str, heads: int, pattern: Pattern) -> None:
        super().__init__(kind, pattern._json)
        self.tables = nn.ParameterList(
            _table(heads, len(kernel.update), len(kernel.sensor))
            if kind == "pair"
            else _table(heads, *offsets.table_shape(kernel, pattern.border))
            for kernel in pattern.kernels
        )
        self.reset_parameters()

    def forward(self, form: Form, grid: Grid) -> list[Tensor]:
        if self.kind == "pair":
            return list(self.tables)
        indices = tables.offset_index(form.laid, self.tables[0].device)
        return [_look_up(table, index) for table, index in zip(self.tables, indices, strict=True)]


class FullBias(LearnedBias):
    """The table of full attention, made for one grid and resampled for others."""

    def __init__(self, kind: str, heads: int, grid: Grid) -> None:
        super().__init__(kind, "")
        self.grid = grid
        cells = math.prod(grid)
        self.table = _table(heads, *((cells, cells) if kind == "pair" else _offsets(grid)))
        self.reset_parameters()

    def tables_for(self, grid: Sequence[int]) -> dict[str, Tensor]:
        """The parameters that a bias made for `grid` would hold."""
        if self.kind == "pair":
            _check_pairs(len(self.table), grid)
            return {"table": resample_pairs(self.table, self._checked(grid), grid)}
        table = resample(self.table.flatten(1), _offsets(self._checked(grid)), _offsets(grid))
        return {"table": table.unflatten(1, _offsets(grid))}

    def forward(self, form: Form, grid: Grid) -> list[Tensor]:
        _check_one_grid(form)
        _check_pairs(len(self.table), grid)
        table = self.tables_for(grid)["table"]
        if self.kind == "pair":
            return [table]
        place = _offset_places(grid, table.device)
        return [_look_up(table, (place - place[:, None] + table[0].numel() // 2)[None])]

    def by_pair(self, form: Form, grid: Grid) -> ByPair:
        """The same bias, in memory that grows with the cells and not with their pairs."""
        _check_one_grid(form)
        if self.kind == "relative":
            table = self.tables_for(grid)["table"].flatten(1)
            place, centre = _offset_places(grid, table.device), table.shape[1] // 2
            return lambda h, i, j: table[h, place[j] - place[i] + centre]
        # Resampled along the queries, each key is still a mix of a few of the table's.
        by_query = resample(self.table.mT, self._checked(grid), grid)
        cells = torch.eye(self.table.shape[1], dtype=self.table.dtype, device=self.table.device)
        corners = min(2 ** len(grid), len(cells))
        weight, cell = resample(cells, self.grid, grid).topk(corners, dim=0)
        mixes = list(zip(weight.unbind(), cell.unbind(), strict=True))
        return lambda h, i, j: sum([by_query[h, cell[j], i] * weight[j] for weight, cell in mixes])

    def _checked(self, grid: Sequence[int]) -> Grid:
        """The table's own grid, if it has the axes of `grid`."""
        if len(grid) != len(self.grid):
            raise InputError(
                f"the position bias is for a {by(self.grid)} grid, so it needs a "
                f"{len(self.grid)}-D grid, got {by(grid)}"
            )
        return self.grid


def _check_pairs(heads: int, grid: Sequence[int]) -> None:
    check_limit(
        "the number of entries in a position bias",
        heads * math.prod(grid) ** 2,
        MAX_TABLE_ENTRIES,
        f"here full attention has one for each head and pair of the {by(grid)} cells. Use a "
        'smaller input, a pattern or no bias: in a PAT model, full_bias="none"',
    )


def _check_one_grid(form: Form) -> None:
    if form.grid != form.sensor_grid:
        raise InputError(
            f"a learned bias on full attention needs one grid, got {by(form.grid)} for x and "
            f'{by(form.sensor_grid)} for context; use bias="alibi" or rope=True'
        )


def _table(*shape: int) -> nn.Parameter:
    check_limit("the number of entries in a position bias", math.prod(shape), MAX_TABLE_ENTRIES)
    return nn.Parameter(torch.empty(shape))


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.flatten(1).index_select(1, index.flatten()).view(-1, *index.size())


def _offsets(grid: Sequence[int]) -> Grid:
    return tuple(2 * size - 1 for size in grid)


@planned
def _offset_places(grid: Grid, device: torch.device) -> Tensor:
    """`(cells,)`. The difference of two is their offset's place, from the table's centre."""
    place = np.ravel_multi_index(tuple(np.indices(grid)), _offsets(grid)).ravel()
    return torch.from_numpy(place).to(device, torch.int32)
