"""The search for nearest neighbours, a block of pairs at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.core.forms.picking import picks, picks_of_each, top
from graphattn.core.tensors.precision import no_autocast
from graphattn.core.tensors.tracing import is_eager

CACHED_PAIRS = 2**20
"""How many pairs a CPU scores at a time, so that they stay in its cache."""
BLOCK_PAIRS = 2**22
"""How many pairs of each sample are scored at a time on other devices, and in a trace."""

_GROUP = 16
_NEARER_THAN_ANY = 2.0
"""Above every cosine and every negated distance."""


class Search(NamedTuple):
    amount: int | float
    dilation: int
    euclidean: bool
    """Otherwise the points are unit vectors, and nearness is their dot product."""

    def run(self, updates: Tensor, sensors: Tensor | None, real: Tensor | None) -> Tensor:
        """`(batch, updates, picks)` sensors, −1 for none, from points `(batch, nodes, axes)`.

        Only sensors that are `real` are picked. On a tie the lower index wins. Without `sensors`
        the points pick among themselves, and each is its own nearest.
        """
        own = None if sensors is not None else torch.arange(updates.shape[1], device=updates.device)
        sensors = updates if sensors is None else sensors
        if real is not None:
            sensors = torch.where(real[..., None], sensors, 0)
            updates = updates if own is None else sensors
        sensors = sensors.mT.contiguous() if self.euclidean else sensors.mT
        if not (is_eager(updates) and updates.is_cpu and updates.shape[0]):
            blocks = _blocks(updates, own, max(BLOCK_PAIRS // sensors.shape[2], 1))
            found = [self._by_threshold(*self._nearness(*rows, sensors, real)) for rows in blocks]
            return torch.cat(found, dim=1)
        batch, rows = max(len(updates), len(sensors)), max(CACHED_PAIRS // sensors.shape[2], 1)
        samples = max(rows // updates.shape[1], 1)
        updates, sensors = (x.expand(batch, -1, -1) for x in (updates, sensors))
        found = []
        for first in range(0, batch, samples):
            some = slice(first, first + samples)
            own_real = None if real is None else real.expand(batch, -1)[some]
            blocks = _blocks(updates[some], own, rows)
            scored = (self._nearness(*block, sensors[some], own_real) for block in blocks)
            found.append(torch.cat([self._by_rank(*block) for block in scored], dim=1))
        return torch.cat(found)

    def _nearness(
        self, updates: Tensor, own: Tensor | None, sensors: Tensor, real: Tensor | None
    ) -> tuple[Tensor, int | Tensor]:
        """The scores of a block, which are −∞ for padding, and how many each row picks."""
        with no_autocast(updates.device):
            scores = _closeness(updates, sensors) if self.euclidean else updates @ sensors
        if own is not None:
            scores[:, torch.arange(own.shape[0], device=own.device), own] = _NEARER_THAN_ANY
        if real is None:
            return scores, picks(self.amount, sensors.shape[2])
        count = picks_of_each(self.amount, real[:, None].sum(-1, keepdim=True), sensors.shape[2])
        return scores + torch.where(real, 0, -math.inf)[:, None], count

    def _by_threshold(self, scores: Tensor, count: int | Tensor) -> Tensor:
        """The picks, in steps that settle ties alike in every runtime."""
        most = picks(self.amount, scores.shape[-1])
        if self.dilation == 1:
            chosen = top(scores, count, most)
        else:
            rank = scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
            chosen = (rank % self.dilation == 0) & (rank < count * self.dilation)
        numbers = torch.arange(scores.shape[-1], device=scores.device)
        return torch.where(chosen & (scores != -math.inf), numbers, -1).topk(most).values

    def _by_rank(self, scores: Tensor, count: int | Tensor) -> Tensor:
        """The same picks in far fewer passes. Only the rows with a tie go by their threshold."""
        most = picks(self.amount, scores.shape[-1])
        if most * self.dilation >= scores.shape[-1]:
            return self._by_threshold(scores, count)
        best, found = _largest(scores, most * self.dilation + 1)
        tied = ~(best[..., 1:] < best[..., :-1]).all(-1)
        found = found[..., : -1 : self.dilation]
        if isinstance(count, Tensor):
            found = torch.where(torch.arange(most, device=count.device) < count, found, -1)
            count = count.expand(*tied.shape, 1)[tied]
        if tied.any():
            found[tied] = self._by_threshold(scores[tied], count)
        return found


def _blocks(updates: Tensor, own: Tensor | None, rows: int) -> list[tuple[Tensor, Tensor | None]]:
    """The points of so many rows at a time, and their own numbers among the sensors."""
    spans = [slice(first, first + rows) for first in range(0, updates.shape[1], rows)]
    return [(updates[:, span], None if own is None else own[span]) for span in spans]


def _closeness(updates: Tensor, sensors: Tensor) -> Tensor:
    """Minus the squared distances. They come from differences, which stay exact far from 0."""
    scores = updates.new_zeros(())
    for axis in range(updates.shape[2]):
        apart = updates[:, :, axis, None] - sensors[:, None, axis]
        scores = torch.addcmul(scores, apart, apart, value=-1)
    return scores


def _largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`. The largest scores lie in the groups whose peaks are largest, so it skips others."""
    length, device = scores.shape[-1], scores.device
    groups = length // _GROUP
    if groups < 4 * count:
        return scores.topk(count)
    peaks = scores[..., : groups * _GROUP].unflatten(-1, (_GROUP, groups)).amax(-2)
    members = _largest(peaks, count)[1][..., None] + groups * torch.arange(_GROUP, device=device)
    rest = torch.arange(groups * _GROUP, length, device=device).expand(*scores.shape[:-1], -1)
    columns = torch.cat([members.flatten(-2), rest], dim=-1)
    best, places = scores.gather(-1, columns).topk(count)
    return best, columns.gather(-1, places)
