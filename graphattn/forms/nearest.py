"""Nearest neighbours, held as the points until the padding is known, then searched in blocks."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from graphattn.forms.base import Form, Matrices
from graphattn.forms.chosen import Chosen, hearing_all
from graphattn.forms.picking import picks, picks_of_each, top
from graphattn.forms.tables import Group
from graphattn.tensors.caching import Plans
from graphattn.tensors.precision import no_autocast

BLOCK_PAIRS = 2**19
"""How many pairs of each sample are scored at a time."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Nearest(Form):
    kind: ClassVar[str] = "nearest"

    update_points: Tensor
    """`(batch, nodes, axes)`, in float32 or better and without gradient."""
    sensor_points: Tensor
    amount: int | float
    euclidean: bool
    """Otherwise nearness is the dot product."""
    dilation: int = 1
    self_loops: bool = False
    """Whether a node that is not among its own picks hears itself too."""
    plans: Plans | None = None
    """Where a graph that several layers use keeps its search."""

    @property
    def home(self) -> torch.device:
        return self.update_points.device

    def batch_tensors(self) -> dict[str, Tensor]:
        return super().batch_tensors() | {"the graph": self.update_points[:, None]}

    def with_self_loops(self) -> Form:
        return dataclasses.replace(self, self_loops=True)

    def matrices(self, device: torch.device) -> Matrices:
        return self.evaluated().matrices(device)

    def evaluated(self) -> Chosen:
        kept = self.plans if self.sensor_mask is None else None
        heard = self._search() if kept is None else kept.get("search", self._search)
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
        sensors, cells = self.sensor_points[:, leaders:], self.sensors - leaders
        real = None if self.sensor_mask is None else self.sensor_mask[:, None, leaders:]
        most = picks(self.amount, cells)
        count = most if real is None else picks_of_each(self.amount, real.sum(-1, True), cells)
        found = []
        for updates in self.update_points[:, leaders:].split(max(BLOCK_PAIRS // cells, 1), dim=1):
            scores = self._nearness(updates, sensors)
            scores = scores if real is None else torch.where(real, scores, -math.inf)
            chosen = self._chosen(scores, count, most)
            chosen = chosen if real is None else chosen & real
            # The picks' own numbers have no ties, so `topk` lists them alike in every runtime.
            numbers = torch.arange(leaders, self.sensors, device=self.home)
            found.append(torch.where(chosen, numbers, -1).topk(most).values)
        return torch.cat(found, dim=1)

    def _nearness(self, updates: Tensor, sensors: Tensor) -> Tensor:
        with no_autocast(self.home):
            if self.euclidean:  # by differences, which stay exact far from the origin
                return -torch.cdist(updates, sensors, compute_mode="donot_use_mm_for_euclid_dist")
            return updates @ sensors.transpose(-2, -1)

    def _chosen(self, scores: Tensor, count: int | Tensor, most: int) -> Tensor:
        if self.dilation == 1:
            return top(scores, count, most)
        rank = scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        return (rank % self.dilation == 0) & (rank < count * self.dilation)
