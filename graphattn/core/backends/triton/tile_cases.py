"""The first-use check's cases for the tile kernels."""

import operator
from typing import NamedTuple

import torch

from graphattn.core.backends.call import Additive, Call, Dot, Dropout, Given, Own, Score
from graphattn.core.backends.triton import cases
from graphattn.core.backends.triton.cases import Draw, Fields, features
from graphattn.core.forms import tables
from graphattn.core.forms.base import Form
from graphattn.core.forms.chosen import Chosen, hearing_all
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.forms.routed import TILE_CELLS
from graphattn.core.forms.tiles import Tiles, lay_out
from graphattn.patterns import lattice, octagon

NODES = 300
"""Enough for several blocks, and for a node that hears all to be cut into pieces."""
_GRIDS = {1: (NODES,), 2: (15, 20), 3: (5, 6, 10)}


class TileCase(NamedTuple):
    graph: str
    """`"pattern"`, `"edge list"`, `"neighbours"` or `"chosen tiles"`."""
    pattern: str
    global_tokens: int
    primitive: str
    score: str
    key_dim: int
    value_dim: int
    biased: bool
    """By a pattern's positions, or by a number for each sensor of chosen tiles."""
    on_edges: bool
    """Whether the call gives values on the edges, or reads their weights."""
    masked: bool
    dropout: bool

    @staticmethod
    def fields_like(call: Call) -> Fields:
        form, score = call.form, call.score
        graph: tuple[str, str, int]
        biased, on_edges = isinstance(score, Dot), score.on_edges is not None
        if isinstance(form, Tiles):
            graph = "pattern", form.pattern, min(form.layout[3], 1)
            biased = isinstance(score, Dot) and score.tables is not None
        elif isinstance(form, Chosen):
            graph = "chosen tiles" if form.tables[0].update.shape[1] > 1 else "neighbours", "", 1
            biased = biased and form.sensor_bias is not None
        else:
            assert isinstance(form, Edges)
            graph, biased = ("edge list", "", 0), False
            weighted = form.values is not None and score.kind != "dot"
            on_edges |= weighted or (form.kept is not None and call.primitive != "scores")
        key_dim = operator.index(score.q.shape[-1]) if isinstance(score, Dot) else 0
        dims = key_dim, operator.index(call.v.shape[-1])
        masked = form.update_mask is not None or form.sensor_mask is not None
        options = biased, on_edges, masked, call.dropout is not None
        return [(*graph, call.primitive, score.kind, *dims, *options)]

    def title(self) -> str:
        return f"{self.graph} + {self.score} ({self.primitive}, head size {self.value_dim})"

    def call(self, draw: Draw) -> Call:
        device = draw(0).device
        form, planes = self._form(device), (cases.BATCH, cases.HEADS)
        (v,) = features(draw, form.sensors, self.value_dim)
        given = self.on_edges or self.score == "given"
        on_edges = draw(*planes, form.edge_count()) if given else None
        score: Score = Own() if on_edges is None else Given(on_edges)
        if self.score == "additive":
            score = Additive(draw(*planes, form.updates), draw(*planes, form.sensors), on_edges)
        elif self.score == "dot":
            q, k = features(draw, form.sensors, self.key_dim, self.key_dim)
            biases = None
            if self.biased and isinstance(form, Tiles):
                drawn = [draw(cases.HEADS, *shape[1:]) for shape in form.kernel_shapes()]
                biases = form.group_biases(drawn, cases.HEADS)
            score = Dot(q, k, self.key_dim**-0.5, biases, on_edges)
        number = torch.arange(cases.BATCH * cases.HEADS * form.updates, device=device)
        if self.masked:
            mask = (number % 7 != 3).view(*planes, -1)[:, 0]
            form = form.with_masks(mask, mask)
        keys = (number * 2_654_435_761).int().view(*planes, -1) | 1
        dropout = Dropout(0.25, -(2**30), keys, keys[0, 0].flip(0)) if self.dropout else None
        return Call(form, self.primitive, score, v, cases.HEADS, dropout=dropout)

    def _form(self, device: torch.device) -> Form:
        if self.graph == "pattern":
            return lay_out(self.pattern, _grid(self.pattern), None, self.global_tokens)
        node = torch.arange(NODES, device=device)
        if self.graph == "edge list":  # node 0 hears all and is heard by all
            exists = ((node[:, None] + 3 * node) % 101 == 0) | (node[:, None] * node == 0)
            update, sensor = exists.nonzero(as_tuple=True)
            return Edges(sensors=NODES, updates=NODES, edges=EdgeList(sensor, update, len(sensor)))
        cells, picks = (1, 5) if self.graph == "neighbours" else (TILE_CELLS, 90)
        update = torch.arange(1, NODES + -(NODES - 1) % cells, device=device).view(-1, cells)
        planes = cases.BATCH, cases.HEADS
        first = 37 * torch.arange(cases.BATCH * cases.HEADS * len(update), device=device)
        sensor = (first.view(*planes, -1, 1) + 2 * node[:picks]) % NODES
        group = tables.Group(torch.where(update < NODES, update, -1), sensor, 0 * update[:, 0])
        return Chosen(
            sensors=NODES,
            updates=NODES,
            tables=(group, hearing_all(1, NODES, device)),
            slots=torch.where(node > 0, node - 1, update.numel()),
            sensor_bias=(node % 5 / 4).expand(*planes, -1) if self.biased else None,
        )


def _grid(pattern: str) -> list[int]:
    if not pattern:
        return [NODES // 2]
    own = tables.decode(pattern)
    return [
        size + -size % (lattice.period(own.lattice, axis) if border == "wrap" else 1)
        for axis, (size, border) in enumerate(zip(_GRIDS[own.ndim], own.border, strict=True))
    ]


PRESET_CASES = (
    TileCase(
        "pattern", octagon()._json, 0, "softmax_sum", "dot", 32, 32, True, False, False, False
    ),
)
