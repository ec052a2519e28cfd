"""What k-NN and routed graphs run as: tiles whose sensors differ by sample and head."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from graphattn.core.forms.base import Matrices
from graphattn.core.forms.grouped import Grouped
from graphattn.core.forms.tables import Group


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Chosen(Grouped):
    kind: ClassVar[str] = "chosen"

    tables: tuple[Group, ...]
    """Each `sensor` is `(batch or 1, heads or 1, tiles, cells)`, with no node twice in a tile."""
    slots: Tensor
    sensor_bias: Tensor | None = None
    """`(batch, heads, sensors)` to add to every `dot` score of a sensor. It has no gradient."""

    @property
    def home(self) -> torch.device:
        return self.slots.device

    def groups(self, device: torch.device) -> tuple[Group, ...]:
        return tuple(Group(*(table.to(device) for table in group)) for group in self.tables)

    def slot_of_node(self, device: torch.device) -> Tensor:
        return self.slots.to(device)

    def matrices(self, device: torch.device) -> Matrices:
        self.check_dense()
        rows = []
        for update, sensor, _ in self.groups(device):
            sensor = sensor.expand(*self.tables[0].sensor.shape[:2], -1, -1)
            nobody = sensor.new_zeros(*sensor.shape[:3], 1 + self.sensors, dtype=torch.bool)
            heard = nobody.scatter(-1, sensor + 1, True)[..., 1:]
            rows.append(heard.repeat_interleave(update.shape[1], dim=2))
        exists = torch.cat(rows, dim=2).index_select(2, self.slot_of_node(device))
        return Matrices(self.without_padding(exists), None)


def hearing_all(updates: int, sensors: int, device: torch.device) -> Group:
    """The one tile of the global tokens, which are the first `updates` nodes."""
    update, sensor = (torch.arange(count, device=device) for count in (updates, sensors))
    return Group(update[None], sensor[None, None, None], update.new_zeros(1))
