"""Masks, which say for each pair whether it is an edge."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms.base import Form
from graphattn.core.forms.edges import EdgeList
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.heads import one_head


class Mask(NamedTuple):
    rows: Tensor
    """`(queries, …)` if the batch shares it, and otherwise after `(batch or 1, heads or 1)`.

    Either booleans, one for each key, or the *bounds* of each query's runs of keys in ascending
    order: first, stop, first, stop, and so on. Empty runs fill the shorter rows.
    """
    plans: Plans | None = None
    """Where to keep what is derived from `rows`, if they are used again."""
    picked_among: float | Tensor = 1.0

    def tensor(self) -> Tensor:
        return self.rows

    def is_matrix(self) -> bool:
        return self.rows.dtype == torch.bool

    def of_head(self, head: int, heads: int) -> "Mask":
        return Mask(one_head(self.rows, head, heads), None, self.picked_among)

    def rows_on(self, device: torch.device) -> Tensor:
        if self.plans is None or device == self.rows.device:
            return self.rows.to(device)
        return self.plans.get(device, lambda: self.rows.to(device))

    def loops(self) -> Tensor:
        """`(…, queries, 1)`: whether each hears itself."""
        if self.is_matrix():
            return self.rows.diagonal(0, -2, -1)[..., None]
        return (self.rows <= self._queries()).sum(-1, keepdim=True) % 2 == 1

    def with_loops(self) -> "Mask":
        """Bounds in which every query hears itself."""
        query = self._queries()
        added = torch.where(self.loops(), 0, torch.cat([query, query + 1], dim=-1))
        return Mask(torch.cat([self.rows, added], dim=-1).sort(dim=-1).values, Plans())

    def degrees(
        self, form: Form, device: torch.device, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Those of bounds, without listing their keys."""
        bounds = self.rows_on(device)
        hearing, heard = (
            bounds.new_ones(nodes) if mask is None else mask[:, None].long()
            for mask, nodes in ((form.update_mask, form.updates), (form.sensor_mask, form.sensors))
        )
        planes = torch.broadcast_shapes(bounds.shape[:-2], hearing.shape[:-1], heard.shape[:-1])
        opening = hearing[..., None] * signs(bounds)
        opening, bounds = (x.expand(*planes, -1, -1) for x in (opening, bounds))
        before = F.pad(heard.cumsum(-1), (1, 0)).expand(*planes, -1)
        into = -(before.gather(-1, bounds.flatten(-2)).view(bounds.shape) * opening).sum(-1)
        steps = torch.zeros_like(before).scatter_add(-1, bounds.flatten(-2), opening.flatten(-2))
        return into.to(dtype), (steps.cumsum(-1)[..., :-1] * heard).to(dtype)

    def listed(self) -> EdgeList:
        """The edges of a mask that the batch shares."""
        return (self.plans or Plans()).get("edges", self._listed)

    def _listed(self) -> EdgeList:
        if self.is_matrix():
            update, sensor = self.rows.nonzero(as_tuple=True)
        else:
            update, sensor = torch.repeat_interleave(row_lengths(self.rows)), keys_of(self.rows)
        return EdgeList(sensor, update, len(sensor), origin=self.plans, plans=Plans())

    def _queries(self) -> Tensor:
        return torch.arange(self.rows.shape[-2], device=self.rows.device)[:, None]


def signs(bounds: Tensor) -> Tensor:
    """1 for each bound that starts a run, and −1 for each that stops one."""
    return 1 - 2 * (torch.arange(bounds.shape[-1], device=bounds.device) % 2)


def window_of(rows: Tensor, first: int, stop: int) -> Tensor:
    """A mask's `rows` as booleans, for the keys from `first` to `stop`."""
    if rows.dtype == torch.bool:
        return rows[..., first:stop]
    if rows.shape[-1] == 2:
        key = torch.arange(first, stop, device=rows.device)
        return (rows[..., :1] <= key) & (key < rows[..., 1:])
    steps = rows.new_zeros(*rows.shape[:-1], stop - first + 1)
    steps = steps.scatter_add(-1, rows.clamp(first, stop) - first, signs(rows).expand_as(rows))
    return steps.cumsum(-1)[..., :-1] > 0


def keys_of(bounds: Tensor) -> Tensor:
    """The keys of all runs, end to end."""
    first, stop = bounds[..., ::2].flatten(), bounds[..., 1::2].flatten()
    shifts = (stop - (stop - first).cumsum(0)).repeat_interleave(stop - first)
    return shifts + torch.arange(len(shifts), device=bounds.device)


def row_lengths(rows: Tensor) -> Tensor:
    """How many keys each query of a mask has."""
    return rows.sum(-1) if rows.dtype == torch.bool else (rows[..., 1::2] - rows[..., ::2]).sum(-1)
