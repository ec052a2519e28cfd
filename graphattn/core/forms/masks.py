"""Masks: graphs that say for each pair whether it is an edge, and that run in blocks of pairs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms.base import Biases, Form, Matrices
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.heads import one_head
from graphattn.errors import InputError


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Mask(Form):
    kind: ClassVar[str] = "mask"

    rows: Tensor
    """`(queries, …)` if the batch shares it, and otherwise after `(batch or 1, heads or 1)`.

    Either booleans, one for each key, or the *bounds* of each query's runs of keys in ascending
    order: first, stop, first, stop, and so on. Empty runs fill the shorter rows.
    """
    picked_among: float | Tensor = 1.0
    plans: Plans | None = None
    """Where to keep what is derived from `rows`, if they are used again."""

    @property
    def shared(self) -> bool:
        return self.rows.ndim == 2

    @property
    def is_matrix(self) -> bool:
        return self.rows.dtype == torch.bool

    @property
    def home(self) -> torch.device:
        return (self.rows if self.values is None else self.values).device

    @property
    def origin(self) -> object:
        return self.plans

    def batch_tensors(self) -> dict[str, Tensor]:
        own = {} if self.shared else {"the graph": self.rows.to(self.home)}
        return super().batch_tensors() | own

    def candidates(self) -> float | Tensor:
        return self.picked_among

    def of_head(self, head: int, heads: int) -> Form:
        if self.shared:
            return self
        rows, values = one_head(self.rows, head, heads), self.values
        values = values if values is None or values.ndim < 4 else one_head(values, head, heads)
        return dataclasses.replace(self, rows=rows, values=values, plans=None)

    def rows_on(self, device: torch.device) -> Tensor:
        if self.plans is None or device == self.rows.device:
            return self.rows.to(device)
        return self.plans.get(device, lambda: self.rows.to(device))

    def weights_on(self, device: torch.device) -> Tensor | None:
        """`(batch or 1, heads or 1, queries, keys)`. `values` may lack the axis of heads."""
        if (weights := self.values) is None:
            return None
        weights = weights if weights.ndim == 4 else weights[:, None]
        return weights.to(device, torch.promote_types(weights.dtype, torch.float32)).clamp(min=0)

    def matrices(self, device: torch.device) -> Matrices:
        if not self.is_matrix:
            self.check_dense()
        exists = window_of(self.rows_on(device), 0, self.sensors)
        return Matrices(self.without_padding(exists), self.weights_on(device))

    def group_biases(self, bias: Tensor | Sequence[Tensor], heads: int) -> Biases:
        if self.shared:
            return super().group_biases(bias, heads)
        size = tuple(bias.shape) if isinstance(bias, Tensor) else type(bias).__name__
        if not isinstance(bias, Tensor) or size[2:] != (self.updates, self.sensors):
            raise InputError(
                "a mask's bias has shape (batch or 1, heads or 1, queries, keys), and the graph "
                f"has {self.updates:,} queries and {self.sensors:,} keys, got {size}"
            )
        return (bias,)

    def bias_matrix(self, biases: Biases) -> Tensor:
        assert biases[0] is not None
        return biases[0]

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.is_matrix:
            return super().degrees(device, dtype)
        bounds = self.rows_on(device)
        hearing, heard = (
            bounds.new_ones(nodes) if mask is None else mask[:, None].long()
            for mask, nodes in ((self.update_mask, self.updates), (self.sensor_mask, self.sensors))
        )
        planes = torch.broadcast_shapes(bounds.shape[:-2], hearing.shape[:-1], heard.shape[:-1])
        opening = hearing[..., None] * signs(bounds)
        opening, bounds = (x.expand(*planes, -1, -1) for x in (opening, bounds))
        before = F.pad(heard.cumsum(-1), (1, 0)).expand(*planes, -1)
        into = -(before.gather(-1, bounds.flatten(-2)).view(bounds.shape) * opening).sum(-1)
        steps = torch.zeros_like(before).scatter_add(-1, bounds.flatten(-2), opening.flatten(-2))
        return into.to(dtype), (steps.cumsum(-1)[..., :-1] * heard).to(dtype)

    def with_self_loops(self) -> Form:
        node = torch.arange(self.updates, device=self.rows.device)[:, None]
        if self.is_matrix and not self.shared:
            return looped(self)
        if self.is_matrix:
            has_one = self.rows.diagonal()[:, None]
        else:
            has_one = (self.rows <= node).sum(-1, keepdim=True) % 2 == 1
        if self.shared:
            return self if has_one.all() else self.as_edges(self.home).with_self_loops()
        added = torch.where(has_one, 0, torch.cat([node, node + 1], dim=-1))
        rows = torch.cat([self.rows, added], dim=-1).sort(dim=-1).values
        return dataclasses.replace(self, rows=rows, plans=Plans())

    def as_edges(self, device: torch.device) -> Edges:
        """The same graph as an edge list, if the batch shares it."""
        plans = self.plans or Plans()
        return Edges(**self.sides(), edges=plans.get("edges", self._listed))

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.as_edges(device).edge_list(device) if self.shared else super().edge_list(device)

    def edge_weights(self, device: torch.device) -> Tensor | None:
        return None if self.shared else super().edge_weights(device)

    def _listed(self) -> EdgeList:
        if self.is_matrix:
            update, sensor = self.rows.nonzero(as_tuple=True)
        else:
            update, sensor = torch.repeat_interleave(row_lengths(self.rows)), keys_of(self.rows)
        return EdgeList(sensor, update, len(sensor), origin=self.origin, plans=Plans())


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


def looped(form: Form) -> Mask:
    """Any form as matrices, with the self-loops that it lacks at weight 1."""
    exists, weights = form.matrices(form.home)
    added = torch.eye(form.updates, dtype=torch.bool, device=form.home) & ~exists
    values = None if weights is None else torch.where(added, 1, weights)
    return Mask(**form.sides(), rows=exists | added, values=values, picked_among=form.candidates())
