"""Tiles: blocks in which every pair is an edge, as tables that list their queries and keys."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms.base import Form
from graphattn.core.forms.tables import Group


class Tiles(NamedTuple):
    """Each node is updated in one tile, and no tile has a sensor twice."""

    groups: tuple[Group, ...]
    slots: Tensor
    """Where each update node stands in the groups' update tables, flattened and joined."""
    key_bias: Tensor | None = None
    """`(batch, heads, sensors)` to add to every `dot` score of a sensor. It has no gradient."""

    def tensor(self) -> Tensor:
        return self.groups[0].sensor

    def to(self, device: torch.device) -> "Tiles":
        groups = [
            own._replace(update=own.update.to(device), sensor=own.sensor.to(device))
            for own in self.groups
        ]
        return self._replace(groups=tuple(groups), slots=self.slots.to(device))

    def matrix(self, sensors: int) -> Tensor:
        """`(…, updates, sensors)`: which pairs are edges."""
        rows = []
        for update, sensor, _ in self.groups:
            sensor = sensor.expand(*self.tensor().size()[:-2], -1, -1)
            nobody = sensor.new_zeros(*sensor.size()[:-1], 1 + sensors, dtype=torch.bool)
            heard = nobody.scatter(-1, sensor + 1, True)[..., 1:]
            rows.append(heard.repeat_interleave(update.size(1), dim=-2))
        return torch.cat(rows, dim=-2).index_select(-2, self.slots)

    def degrees(self, form: Form, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        into, out_of = [], self.slots.new_zeros((), dtype=dtype)
        for group in self.groups:
            hearing = present(group.update, form.update_mask).to(dtype)
            heard = present(group.sensor, form.sensor_mask).to(dtype)
            into.append((hearing * heard.sum(-1, keepdim=True)).flatten(-2))
            sent = (heard * hearing.sum(-1, keepdim=True)).flatten(-2)
            sensor = group.sensor.flatten(-2).clamp(min=0).expand_as(sent)
            zeros = sent.new_zeros(*sent.shape[:-1], form.sensors)
            out_of = out_of + zeros.scatter_add(-1, sensor, sent)
        joined = torch.cat([x.expand(*out_of.shape[:-1], -1) for x in into], dim=-1)
        return joined.index_select(-1, self.slots), out_of


def chosen(form: Form, update: Tensor, slots: Tensor, keys: list[Tensor]) -> Tiles:
    """The tiles of the grid's nodes, and a last one in which the global tokens hear all.

    Args:
        form: Whose nodes they are.
        update: `(tiles, cells)`.
        slots: As in `Tiles`.
        keys: Each `(batch or 1, heads or 1, tiles, …)`: whom a tile hears beside the global tokens.
    """
    leaders, others = torch.arange(form.global_tokens, device=slots.device), []
    if form.global_tokens:
        keys = [leaders.expand(*keys[0].shape[:3], -1), *keys]
        everyone = torch.arange(form.sensors, device=slots.device)
        others = [Group(leaders[None], everyone[None, None, None])]
    sensor = keys[0] if len(keys) == 1 else torch.cat(keys, dim=-1)
    return Tiles((Group(update, sensor), *others), slots)


def present(table: Tensor, mask: Tensor | None) -> Tensor:
    """Which cells of `table` hold a node that is not padding."""
    return table >= 0 if mask is None else gather(mask[:, None, :, None], table)[..., 0]


def gather(x: Tensor, table: Tensor) -> Tensor:
    """From `(batch, heads, nodes, dim)` to `(batch, heads, tiles, cells, dim)`.

    Absent cells read zeros, so that no NaN travels by them.
    """
    rows, cells = F.pad(x, (0, 0, 1, 0)), table.flatten(-2) + 1
    if table.ndim == 2:
        found = rows.index_select(2, cells)
    else:
        sample = torch.arange(x.shape[0], device=x.device)[:, None, None]
        found = rows[sample, torch.arange(x.shape[1], device=x.device)[:, None], cells]
    return torch.unflatten(found, 2, (table.size(-2), table.size(-1)))
