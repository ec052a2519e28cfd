"""Routed graphs: a tile hears a few groups of sensors one by one, and the rest as means."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from graphattn.core.forms.base import Form, Grid, Matrices
from graphattn.core.forms.chosen import Chosen, hearing_all
from graphattn.core.forms.grouped import present
from graphattn.core.forms.heads import PerHead
from graphattn.core.forms.masks import looped
from graphattn.core.forms.tables import Group
from graphattn.core.forms.tiles import lay_out
from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.heads import one_head
from graphattn.core.tensors.tracing import pinned

TILE_CELLS = 64


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Routes(Form):
    """Its edges are the picked ones. Only the score `dot` also hears the means."""

    kind: ClassVar[str] = "routed"

    grid: Grid
    members: Tensor
    """`(batch, heads, groups, size)`: each group's sensors, and −1 where the last one has fewer."""
    ranking: Tensor
    """`(batch, heads, tiles, groups)`: each tile's groups, those that get most attention first."""
    picks: int
    """How many groups a tile hears one by one, at most."""
    sample_picks: Tensor | None = None
    """`(batch, 1)`, if the samples differ in that: each has from `fewest_picks` to `picks`."""
    fewest_picks: int = 0
    tolerance: float | None = None
    """If there is one, each call of attention chooses its own picks."""
    rows: tuple[Tensor, Tensor] | None = None
    """In a call that has been checked, its keys and values in the order of `counts`."""
    budgets: list[Tensor]
    """What those calls chose, where that could be read: `(batch, heads)` numbers of keys."""

    @property
    def home(self) -> torch.device:
        return self.members.device

    def batch_tensors(self) -> dict[str, Tensor]:
        return super().batch_tensors() | {"the graph": self.members}

    def of_head(self, head: int, heads: int) -> Self:
        members, ranking = (one_head(x, head, heads) for x in (self.members, self.ranking))
        rows = self.rows and (
            one_head(self.rows[0], head, heads),
            one_head(self.rows[1], head, heads),
        )
        return dataclasses.replace(self, members=members, ranking=ranking, rows=rows)

    def by_head(
        self, picks: Sequence[int], sample_picks: Tensor, fewest_picks: Sequence[int]
    ) -> PerHead:
        """With those fields for each head. A head that picks every group is full attention."""
        forms: list[Form] = []
        for head, (fewest, most) in enumerate(zip(fewest_picks, picks, strict=True)):
            own = dataclasses.replace(self.of_head(head, len(picks)), picks=most, tolerance=None)
            if fewest >= self.members.shape[2]:
                forms.append(lay_out("", self.grid, self.sensor_grid, self.global_tokens))
            elif fewest < most:
                each = sample_picks[:, head : head + 1]
                forms.append(dataclasses.replace(own, sample_picks=each, fewest_picks=fewest))
            else:
                forms.append(own)
        return PerHead(**self.sides(), forms=tuple(forms))

    def with_self_loops(self) -> Form:
        return looped(self)

    def matrices(self, device: torch.device) -> Matrices:
        return self.picked_edges().matrices(device)

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.picked_edges().degrees(device, dtype)

    def picked_edges(self) -> Chosen:
        picked = self.ranking[..., : self.picks].flatten(2)[..., None]
        exact = self.members.gather(2, picked.expand(-1, -1, -1, self.members.shape[3]))
        exact = torch.unflatten(exact, 2, (self.ranking.shape[2], self.picks))
        if self.sample_picks is not None:
            exact = torch.where(self._picked()[..., : self.picks, None], exact, -1)
        return self._tiles([exact.flatten(3)], self.sides())

    def by_group(self, dtype: torch.dtype) -> Chosen:
        """All that `dot` hears, with the sensors in the order of `counts`."""
        (groups, size), leaders = pinned(self.members.shape[2:]), self.global_tokens
        first = leaders + size * self.ranking[..., : self.picks, None]
        exact = first + torch.arange(size, device=self.home)
        means = leaders + groups * size + self.ranking
        if self.sample_picks is None:
            means = means[..., self.picks :]
        else:
            picked = self._picked()
            exact = torch.where(picked[..., : self.picks, None], exact, -1)
            means = torch.where(picked, -1, means)[..., self.fewest_picks :]
        sides = self.sides() | {"sensors": leaders + groups * (size + 1), "sensor_mask": None}
        bias = self.counts().to(dtype).log()
        return self._tiles([exact.flatten(3), means], sides | {"sensor_bias": bias})

    def counts(self) -> Tensor:
        """`(batch, heads, rows)`: how many real sensors each seat stands for, and each mean."""
        seated = present(self.seats()[:, :, None], self.sensor_mask)[:, :, 0]
        return torch.cat([seated, self.group_sizes()], dim=2)

    def seats(self) -> Tensor:
        """`(batch, heads, seats)`: the global tokens, and then `members`."""
        leaders = torch.arange(self.global_tokens, device=self.home)
        return torch.cat([leaders.expand(*self.members.shape[:2], -1), self.members.flatten(2)], 2)

    def group_sizes(self) -> Tensor:
        """`(batch, heads, groups)`: how many real sensors each group has."""
        return present(self.members, self.sensor_mask).sum(-1)

    def _picked(self) -> Tensor:
        """`(batch, 1, 1, groups)`: which places of the ranking each sample picks."""
        assert self.sample_picks is not None
        places = torch.arange(self.members.shape[2], device=self.home)
        return places < self.sample_picks[..., None, None]

    def _tiles(self, sensors: list[Tensor], fields: dict[str, Any]) -> Chosen:
        leaders = self.global_tokens
        update, slots = tiles_of(pinned(self.grid), pinned([leaders])[0], self.home)
        heard_by_all = torch.arange(leaders, device=self.home).expand(*self.ranking.shape[:3], -1)
        sensor = torch.cat([heard_by_all, *sensors], dim=-1)
        tables = [Group(update, sensor, torch.zeros_like(update[:, 0]))]
        if leaders:
            tables.append(hearing_all(leaders, self.sensors, self.home))
        return Chosen(**fields, tables=tuple(tables), slots=slots)


@planned
def tiles_of(grid: Grid, leaders: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`(tiles, cells)` update nodes with the absent cells last, and each node's `slot_of_node`."""
    sides = _tile_sides(grid)
    spare = [(0, -size % side) for size, side in zip(grid, sides, strict=True)]
    nodes = np.pad(leaders + np.arange(math.prod(grid)).reshape(grid), spare, constant_values=-1)
    split = [n for size, side in zip(nodes.shape, sides, strict=True) for n in (size // side, side)]
    axes = range(2 * len(grid))
    table = nodes.reshape(split).transpose(*axes[::2], *axes[1::2]).reshape(-1, math.prod(sides))
    table = np.take_along_axis(table, np.argsort(table < 0, axis=1, kind="stable"), axis=1)
    joined = np.concatenate([table.ravel(), np.arange(leaders)])
    slots = np.argsort(joined, kind="stable")[(joined < 0).sum() :]
    return torch.from_numpy(table).to(device), torch.from_numpy(slots).to(device)


def _tile_sides(grid: Grid) -> list[int]:
    """64, 8×8 or 4×4×4. Where the grid is thinner than that, the other sides grow."""
    sides = [1] * len(grid)
    while math.prod(sides) < TILE_CELLS:
        growing = [axis for axis, size in enumerate(grid) if sides[axis] < size]
        if not growing:
            break
        sides[min(reversed(growing), key=sides.__getitem__)] *= 2
    return sides
