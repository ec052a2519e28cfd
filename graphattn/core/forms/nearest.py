"""Nearest neighbours, held as the points until the padding is known, then searched in blocks."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from graphattn.core.forms.base import Form, Matrices
from graphattn.core.forms.chosen import Chosen, hearing_all
from graphattn.core.forms.search import Search
from graphattn.core.forms.tables import Group
from graphattn.core.tensors.caching import Plans


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Nearest(Form):
    kind: ClassVar[str] = "nearest"

    update_points: Tensor
    """`(batch, nodes, axes)`, in float32 or better and without gradient."""
    sensor_points: Tensor | None
    """None if they are the same points, each of which then picks itself first."""
    amount: int | float
    euclidean: bool
    """Otherwise nearness is the dot product."""
    dilation: int = 1
    self_loops: bool = False
    """Whether a node that is not among its own picks hears itself too."""
    plans: Plans
    """Where it keeps its search, for an operator's further calls and for other layers."""

    @property
    def home(self) -> torch.device:
        return self.update_points.device

    def batch_tensors(self) -> dict[str, Tensor]:
        return super().batch_tensors() | {"the graph": self.update_points[:, None]}

    def with_masks(self, update_mask: Tensor | None, sensor_mask: Tensor | None) -> Self:
        form = super().with_masks(update_mask, sensor_mask)
        same = form.sensor_mask is self.sensor_mask
        return form if same else dataclasses.replace(form, plans=Plans())

    def with_self_loops(self) -> Form:
        return dataclasses.replace(self, self_loops=True)

    def edge_weights(self, device: torch.device) -> None:
        return None

    def matrices(self, device: torch.device) -> Matrices:
        return self.evaluated().matrices(device)

    def evaluated(self) -> Chosen:
        heard = self.plans.get("search", self._search)
        leaders = self.global_tokens
        node = torch.arange(self.updates, device=self.home)
        own = node[leaders:, None]
        columns = [node[:leaders].expand(*heard.shape[:2], -1), heard] if leaders else [heard]
        if self.self_loops:
            columns.append(torch.where((heard == own).any(-1, keepdim=True), -1, own))
        sensor = heard if len(columns) == 1 else torch.cat(columns, dim=-1)
        tables = [Group(own, sensor[:, None], torch.zeros_like(own[:, 0]))]
        if leaders:
            tables.append(hearing_all(leaders, self.sensors, self.home))
        return Chosen(**self.sides(), tables=tuple(tables), slots=node.roll(leaders))

    def _search(self) -> Tensor:
        """`(batch, updates, picks)` sensors for the nodes after the global tokens; −1 is none."""
        leaders = self.global_tokens
        sensors = None if self.sensor_points is None else self.sensor_points[:, leaders:]
        real = None if self.sensor_mask is None else self.sensor_mask[:, leaders:]
        search = Search(self.amount, self.dilation, self.euclidean)
        found = search.run(self.update_points[:, leaders:], sensors, real)
        return torch.where(found < 0, found, found + leaders) if leaders else found
