"""Routed graphs: a tile hears a few groups of sensors one by one, and the rest as means."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphattn.core.forms.base import Form, Grid
from graphattn.core.forms.tiles import Tiles, chosen, present
from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.heads import one_head
from graphattn.core.tensors.tracing import pinned

TILE_CELLS = 64


class Routes(NamedTuple):
    """Its edges are the picked ones. Only the score `dot` also hears the means."""

    members: Tensor
    """`(batch, heads, groups, size)`: each group's sensors, and −1 where the last one has fewer."""
    ranking: Tensor
    """`(batch, heads, tiles, groups)`: each tile's groups, those that get most attention first."""
    picks: int
    """How many groups a tile hears one by one, at most."""
    tolerance: float | None
    """If there is one, each call of attention chooses its own picks."""
    budgets: list[Tensor]
    """What those calls chose, where that could be read: `(batch, heads)` numbers of keys."""
    sample_picks: Tensor | None = None
    """`(batch, 1)`, if the samples differ in that: each has from `fewest_picks` to `picks`."""
    fewest_picks: int = 0
    rows: tuple[Tensor, Tensor] | None = None
    """In a call that has been checked, its keys and values in the order of `counts`."""

    def tensor(self) -> Tensor:
        return self.members

    def of_head(self, head: int, heads: int) -> "Routes":
        def own(x: Tensor) -> Tensor:
            return one_head(x, head, heads)

        rows = self.rows and (own(self.rows[0]), own(self.rows[1]))
        return self._replace(members=own(self.members), ranking=own(self.ranking), rows=rows)

    def tiles(self, form: Form) -> Tiles:
        """The picked edges."""
        picked = self.ranking[..., : self.picks].flatten(2)[..., None]
        exact = self.members.gather(2, picked.expand(-1, -1, -1, self.members.shape[3]))
        exact = torch.unflatten(exact, 2, (self.ranking.shape[2], self.picks))
        return chosen(form, *query_tiles(form), [self._of_samples(exact)])

    def with_means(self, form: Form, dtype: torch.dtype) -> Tiles:
        """All that `dot` hears, with the sensors in the order of `counts`."""
        (groups, size), leaders = pinned(self.members.shape[2:]), form.global_tokens
        first = leaders + size * self.ranking[..., : self.picks, None]
        exact = first + torch.arange(size, device=first.device)
        means = leaders + groups * size + self.ranking
        if self.sample_picks is None:
            means = means[..., self.picks :]
        else:
            means = torch.where(self._picked(), -1, means)[..., self.fewest_picks :]
        tiles = chosen(form, *query_tiles(form), [self._of_samples(exact), means])
        return tiles._replace(key_bias=self.counts(form).to(dtype).log())

    def counts(self, form: Form) -> Tensor:
        """`(batch, heads, rows)`: how many real sensors each seat stands for, and each mean."""
        seated = present(self.seats(form)[:, :, None], form.sensor_mask)[:, :, 0]
        return torch.cat([seated, self.group_sizes(form)], dim=2)

    def seats(self, form: Form) -> Tensor:
        """`(batch, heads, seats)`: the global tokens, and then `members`."""
        leaders = torch.arange(form.global_tokens, device=self.members.device)
        return torch.cat([leaders.expand(*self.members.shape[:2], -1), self.members.flatten(2)], 2)

    def group_sizes(self, form: Form) -> Tensor:
        """`(batch, heads, groups)`: how many real sensors each group has."""
        return present(self.members, form.sensor_mask).sum(-1)

    def _picked(self) -> Tensor:
        """`(batch, 1, 1, groups)`: which places of the ranking each sample picks."""
        assert self.sample_picks is not None
        places = torch.arange(self.members.shape[2], device=self.members.device)
        return places < self.sample_picks[..., None, None]

    def _of_samples(self, exact: Tensor) -> Tensor:
        """From `(batch, heads, tiles, picks, size)` to the keys that each sample's tiles pick."""
        if self.sample_picks is not None:
            exact = torch.where(self._picked()[..., : self.picks, None], exact, -1)
        return exact.flatten(3)


def query_tiles(form: Form) -> tuple[Tensor, Tensor]:
    """`tiles_of` a routed graph."""
    return tiles_of(pinned(form.grid), pinned([form.global_tokens])[0], form.home)


@planned
def tiles_of(grid: Grid, leaders: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`(tiles, cells)` update nodes with the absent cells last, and the `slots` of `Tiles`."""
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
