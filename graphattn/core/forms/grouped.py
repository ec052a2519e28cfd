"""What patterns and chosen tiles share: groups of tiles, in which each node is updated once."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms.base import Form
from graphattn.core.forms.tables import Group


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Grouped(Form):
    def groups(self, device: torch.device) -> tuple[Group, ...]:
        raise NotImplementedError

    def slot_of_node(self, device: torch.device) -> Tensor:
        """Where each update node stands in the groups' update tables, flattened and joined."""
        raise NotImplementedError

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        into, out_of = [], torch.zeros((), dtype=dtype, device=device)
        for group in self.groups(device):
            hearing = present(group.update, self.update_mask).to(dtype)
            heard = present(group.sensor, self.sensor_mask).to(dtype)
            into.append((hearing * heard.sum(-1, keepdim=True)).flatten(-2))
            sent = (heard * hearing.sum(-1, keepdim=True)).flatten(-2)
            sensor = group.sensor.flatten(-2).clamp(min=0).expand_as(sent)
            zeros = sent.new_zeros(*sent.shape[:-1], self.sensors)
            out_of = out_of + zeros.scatter_add(-1, sensor, sent)
        joined = torch.cat([x.expand(*out_of.shape[:-1], -1) for x in into], dim=-1)
        return joined.index_select(-1, self.slot_of_node(device)), out_of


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
