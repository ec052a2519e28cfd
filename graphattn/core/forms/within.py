"""Top-k among the edges of a pattern as an edge list, at a cost that grows with those alone."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.picking import picks, picks_of_each, top
from graphattn.core.forms.ranked import MIN_WEIGHT, Ranked
from graphattn.core.forms.tables import Laid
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


def candidates(form: Ranked) -> Edges:
    return form.among().as_edges(form.home)


def plan_of(form: Ranked) -> Plan:
    return Plan(*_plan(form.among().laid, form.symmetrize, form.home))


def on_edges(form: Ranked) -> Edges:
    """The graph, by plain torch."""
    sensor, update = candidates(form).edge_list(form.home)
    with no_autocast(form.home):
        q, k = zeroed(widened(form.q), form.update_mask), zeroed(widened(form.k), form.sensor_mask)
        products = q.index_select(2, update) * k.index_select(2, sensor)
        weights = weights_from(form, products.sum(-1) / math.sqrt(q.shape[-1]))
    return picked(form, weights, not form.binary)


def weights_from(form: Ranked, scores: Tensor) -> Tensor:
    """From the candidates' scores to their weights before calibration; 0 for those left out."""
    listed = candidates(form)
    (sensor, update), live = listed.edge_list(form.home), listed.live_edges(form.home)
    live = torch.ones_like(sensor, dtype=torch.bool) if live is None else live
    chosen = _best(form, scores.detach(), live)
    chosen = chosen | (sensor < form.global_tokens) | (update < form.global_tokens)
    chosen = live & (chosen | (sensor == update) if form.self_loops else chosen)
    if form.binary:
        marks = chosen.to(scores.dtype)
    else:
        alpha = segment_softmax(torch.where(live, scores, -math.inf), update, form.updates)
        count = form.among().degrees(form.home, torch.float32)[0].index_select(-1, update)
        marks = torch.where(chosen, count * alpha + FAINTEST, 0)
    first, second = (F.pad(marks, (0, 1)).index_select(-1, own) for own in plan_of(form).sources)
    return torch.maximum(first, second)


def picked(form: Ranked, weights: Tensor, weighted: bool) -> Edges:
    """The graph of what `weights_from` gave. Unless `weighted`, its weights are all 1."""
    edges, values = candidates(form).edges, weights if weighted else None
    if form.calibration is not None:
        leaders = (form.global_tokens, 0, form.global_tokens, 0)
        shift, gain = (table.to(weights.dtype) for table in form.calibration)
        place = edges.update, edges.sensor
        shifted = F.pad(shift, leaders)[place] + (1.0 if values is None else values)
        values = shifted * F.pad(gain, leaders, value=1.0)[place]
    values = None if values is None else values.clamp(min=MIN_WEIGHT)
    return Edges(**form.sides(), edges=edges, kept=weights.detach(), values=values)


def _best(form: Ranked, scores: Tensor, live: Tensor) -> Tensor:
    """Which edges are the best of their update node's candidates."""
    slots = plan_of(form).slots
    scores, candidate = (
        F.pad(x, (0, 1)).index_select(-1, slots.flatten()).unflatten(-1, slots.size())
        for x in (scores, live)
    )
    count = picks_of_each(form.amount, candidate.sum(-1, keepdim=True), slots.size(1))
    scores = torch.where(candidate, scores, -math.inf)
    best = (top(scores, count, picks(form.amount, slots.size(1))) & candidate).flatten(-2)
    nothing = best.new_zeros(*best.shape[:-1], live.shape[-1] + 1)
    return torch.scatter(nothing, -1, slots.flatten().expand_as(best), best)[..., :-1]


@planned
def _plan(laid: Laid, symmetrize: str, device: torch.device) -> tuple[Tensor, Tensor]:
    sensor, update = tables.edge_table(laid, torch.device("cpu"))[:2]
    edge, none = torch.arange(len(sensor)), len(sensor)
    _, grid, _, leaders = laid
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
