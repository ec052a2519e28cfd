"""Top-k among the edges of a pattern, at a cost that grows with those edges alone."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Matrices
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.masks import looped
from graphattn.core.forms.picking import picks, picks_of_each, top
from graphattn.core.forms.ranked import MIN_WEIGHT, Ranked
from graphattn.core.forms.tables import Layout
from graphattn.core.forms.tiles import Tiles
from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.padding import zeroed
from graphattn.core.tensors.precision import no_autocast, widened
from graphattn.core.tensors.softmax import segment_softmax

FAINTEST = 1e-30
"""What is added to a picked edge's weight, so that it is never 0."""


class Plan(NamedTuple):
    """Tables of edge numbers. The number after the last edge's stands for none."""

    slots: Tensor
    """`(updates, most candidates)`: the edges that each node picks among."""
    sources: Tensor
    """`(2, edges)`: an edge has the larger weight of these two, which makes the graph symmetric."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Within(Ranked):
    """`matrices` defines it. Back ends but `reference` run the edge list that `picked` gives."""

    kind: ClassVar[str] = "within"

    within: Tiles

    @property
    def plain(self) -> bool:
        return False

    def with_self_loops(self) -> Form:
        kept = self.self_loops and tables.hears_itself(self.within.layout)
        return self if kept else looped(self)

    def candidates(self) -> Tensor:
        return self._pattern().degrees(self.home, torch.float32)[0][..., None].clamp(min=1)

    def matrices(self, device: torch.device) -> Matrices:
        self.check_dense()
        return super().matrices(device)

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.on_edges().degrees(device, dtype)

    def listed(self) -> Edges:
        """All the candidates."""
        return self._pattern().as_edges(self.home)

    def plan(self) -> Plan:
        return Plan(*_plan(self.within.layout, self.symmetrize, self.home))

    def on_edges(self) -> Edges:
        """The graph, by plain torch."""
        sensor, update = self.within.edge_list(self.home)
        with no_autocast(self.home):
            q, k = (
                zeroed(widened(self.q), self.update_mask),
                zeroed(widened(self.k), self.sensor_mask),
            )
            products = q.index_select(2, update) * k.index_select(2, sensor)
            weights = self.weights_from(products.sum(-1) / math.sqrt(q.shape[-1]))
        return self.picked(weights, not self.binary)

    def weights_from(self, scores: Tensor) -> Tensor:
        """From the candidates' scores to their weights before calibration; 0 for those left out."""
        sensor, update = self.within.edge_list(self.home)
        live = self.listed().live_edges(self.home)
        live = torch.ones_like(sensor, dtype=torch.bool) if live is None else live
        chosen = self._best(scores.detach(), live)
        chosen = chosen | (sensor < self.global_tokens) | (update < self.global_tokens)
        chosen = live & (chosen | (sensor == update) if self.self_loops else chosen)
        if self.binary:
            marks = chosen.to(scores.dtype)
        else:
            alpha = segment_softmax(torch.where(live, scores, -math.inf), update, self.updates)
            count = self.candidates()[..., 0].index_select(-1, update)
            marks = torch.where(chosen, count * alpha + FAINTEST, 0)
        first, second = (F.pad(marks, (0, 1)).index_select(-1, own) for own in self.plan().sources)
        return torch.maximum(first, second)

    def picked(self, weights: Tensor, weighted: bool) -> Edges:
        """The graph of what `weights_from` gave. Unless `weighted`, its weights are all 1."""
        listed, values = self.listed(), weights if weighted else None
        if self.calibration is not None:
            leaders = (self.global_tokens, 0, self.global_tokens, 0)
            shift, gain = (table.to(weights.dtype) for table in self.calibration)
            place = listed.edges.update, listed.edges.sensor
            shifted = F.pad(shift, leaders)[place] + (1.0 if values is None else values)
            values = shifted * F.pad(gain, leaders, value=1.0)[place]
        values = None if values is None else values.clamp(min=MIN_WEIGHT)
        return Edges(**self.sides(), edges=listed.edges, kept=weights.detach(), values=values)

    def _pattern(self) -> Tiles:
        return self.within.with_masks(self.update_mask, self.sensor_mask)

    def _allowed(self) -> Tensor:
        return self._pattern().matrices(self.home).exists

    def _best(self, scores: Tensor, live: Tensor) -> Tensor:
        """Which edges are the best of their update node's candidates."""
        slots = self.plan().slots
        scores, candidate = (
            F.pad(x, (0, 1)).index_select(-1, slots.flatten()).unflatten(-1, slots.size())
            for x in (scores, live)
        )
        count = picks_of_each(self.amount, candidate.sum(-1, keepdim=True), slots.size(1))
        scores = torch.where(candidate, scores, -math.inf)
        best = (top(scores, count, picks(self.amount, slots.size(1))) & candidate).flatten(-2)
        nothing = best.new_zeros(*best.shape[:-1], live.shape[-1] + 1)
        return torch.scatter(nothing, -1, slots.flatten().expand_as(best), best)[..., :-1]


@planned
def _plan(layout: Layout, symmetrize: str, device: torch.device) -> tuple[Tensor, Tensor]:
    sensor, update = tables.edge_table(layout, torch.device("cpu"))[:2]
    edge, none = torch.arange(len(sensor)), len(sensor)
    _, grid, _, leaders = layout
    nodes = leaders + math.prod(grid)

    candidate = edge[torch.minimum(sensor, update) >= leaders]
    row = update[candidate]
    column = torch.arange(len(row)) - torch.searchsorted(row, row)
    slots = torch.full((nodes, int(F.pad(column, (1, 0)).max()) + 1), none)
    slots[row, column] = candidate

    sources = edge, edge
    if symmetrize != "none":
        codes, reverse = update * nodes + sensor, sensor * nodes + update
        place = torch.searchsorted(codes, reverse)
        mirror = torch.where(F.pad(codes, (0, 1), value=-1)[place] == reverse, place, none)
        own = torch.where(
            update <= sensor if symmetrize == "upper" else update >= sensor, edge, mirror
        )
        sources = (edge, mirror) if symmetrize == "all" else (own, own)
    return slots.to(device), torch.stack(sources).to(device)
