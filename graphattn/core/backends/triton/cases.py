"""Small calls that compile to the same kernels as a user's call, for the first-use check.

A case's fields hold what the kernels are compiled for, and so no number of nodes. `fields_like`
reads them from a call, as constants to `torch.compile`.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.call import Additive, Call, Dot, Dropout, Given, Score
from graphattn.core.backends.triton.launch import INTERPRETED
from graphattn.core.backends.triton.topk_paths import dtypes
from graphattn.core.forms import tables
from graphattn.core.forms.base import Form
from graphattn.core.forms.biases import checked_biases
from graphattn.core.forms.blocks import Blocks, lay_out
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.forms.ranked import Ranked
from graphattn.core.forms.routed import TILE_CELLS
from graphattn.core.forms.tiles import Tiles
from graphattn.patterns import lattice, octagon

BATCH, HEADS = 2, 2
NODES = 300
"""Enough for several blocks, and for a node that hears all to be cut into pieces."""
RANKED_NODES = 37 if INTERPRETED else 301
"""On a GPU, enough for every loop of Top-k's kernels to go round again."""
_GRIDS = {1: (NODES,), 2: (15, 20), 3: (5, 6, 10)}
_TITLES = {"dot": "dot", "additive": "gat", "own": "a weighted sum", "degrees": "degrees"}

Draw = Callable[..., Tensor]
"""`draw(*shape, features=False)`: a random tensor whose gradient the check compares."""

Fields = tuple[int | str, ...]


class TileCase(NamedTuple):
    graph: str
    """`"pattern"`, `"edge list"`, `"neighbours"` or `"chosen tiles"`."""
    primitive: str
    score: str
    key_dim: int
    value_dim: int
    pattern: str = ""
    global_tokens: int = 0
    biased: bool = False
    """By a pattern's positions, or by a number for each sensor of chosen tiles."""
    on_edges: bool = False
    """Whether the call gives values on the edges, or reads their weights."""
    masked: bool = False
    dropout: bool = False

    @staticmethod
    def fields_like(call: Call) -> Fields:
        form, score = call.form, call.score
        graph: tuple[str, str, int]
        biased, on_edges = isinstance(score, Dot), score.on_edges is not None
        if form.pattern is not None:
            graph = "pattern", form.pattern, min(form.laid[3], 1)
            biased = isinstance(score, Dot) and score.tables is not None
        elif isinstance(tiles := form.source, Tiles):
            graph = "chosen tiles" if tiles.groups[0].update.shape[1] > 1 else "neighbours", "", 1
            biased = biased and tiles.key_bias is not None
        else:
            assert isinstance(form, Edges)
            graph, biased = ("edge list", "", 0), False
            weighted = form.values is not None and call.weighted
            on_edges |= weighted or (form.kept is not None and call.primitive != "scores")
        key_dim = operator.index(score.q.shape[-1]) if isinstance(score, Dot) else 0
        dims = key_dim, operator.index(call.v.shape[-1])
        masked = form.update_mask is not None or form.sensor_mask is not None
        options = biased, on_edges, masked, call.dropout is not None
        return graph[0], call.primitive, score.kind, *dims, *graph[1:], *options

    def title(self) -> str:
        return f"{self.graph} + {self.score} ({self.primitive}, head size {self.value_dim})"

    def call(self, draw: Draw) -> Call:
        device = draw(0).device
        form, planes = self._form(device), (BATCH, HEADS)
        (v,) = _features(draw, form.sensors, self.value_dim)
        given = self.on_edges or self.score == "given"
        on_edges = draw(*planes, form.edge_count()) if given else None
        score: Score = Given(on_edges)
        if self.score == "additive":
            score = Additive(draw(*planes, form.updates), draw(*planes, form.sensors), on_edges)
        elif self.score == "dot":
            q, k = _features(draw, form.sensors, self.key_dim, self.key_dim)
            biases = None
            if self.biased and form.pattern is not None:
                drawn = [draw(HEADS, *shape[1:]) for shape in tables.kernel_shapes(form.laid)]
                biases = checked_biases(form, drawn, HEADS)
            score = Dot(q, k, self.key_dim**-0.5, biases, on_edges)
        if self.masked:
            mask = _mask(form.updates, device)
            form = form.with_masks(mask, mask)
        dropout = _dropout(form.updates, device) if self.dropout else None
        return Call(form, self.primitive, score, v, HEADS, dropout=dropout)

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
        planes = BATCH, HEADS
        first = 37 * torch.arange(BATCH * HEADS * len(update), device=device)
        sensor = (first.view(*planes, -1, 1) + 2 * node[:picks]) % NODES
        own = tables.Group(torch.where(update < NODES, update, -1), sensor)
        tiles = Tiles(
            groups=(own, tables.Group(node[None, :1], node[None, None, None])),
            slots=torch.where(node > 0, node - 1, update.numel()),
            key_bias=(node % 5 / 4).expand(*planes, -1) if self.biased else None,
        )
        return Blocks(sensors=NODES, updates=NODES, source=tiles)


class TopKCase(NamedTuple):
    """The graph's options are not compiled in, so a case has all of them at once."""

    score: str
    ranking_dim: int
    key_dim: int
    value_dim: int
    wide_sum: bool
    """Whether the sum's features are float32 though the ranking's are narrower."""

    @staticmethod
    def fields_like(call: Call) -> Fields:
        assert isinstance(call.form, Ranked)
        keys = call.score.q if isinstance(call.score, Dot) else call.v
        dims = [operator.index(x.shape[-1]) for x in (call.form.q, keys, call.v)]
        ranking, summed = dtypes(call)
        score = "degrees" if call.primitive == "degrees" else call.score.kind
        return score, *dims, ranking != summed

    def title(self) -> str:
        return f"Top-k + {_TITLES[self.score]} (head size {self.ranking_dim})"

    def call(self, draw: Draw) -> Call:
        form, planes = self._form(draw), (BATCH, HEADS, RANKED_NODES)
        dims = self.key_dim, self.key_dim, self.value_dim
        q, k, v = _features(draw, RANKED_NODES, *dims, narrow=not self.wide_sum)
        if self.score in ("own", "degrees"):
            primitive = "weighted_sum" if self.score == "own" else "degrees"
            return Call(form, primitive, Given(), v, HEADS)
        score: Score = Additive(draw(*planes), draw(*planes))
        if self.score == "dot":
            score = Dot(q, k, self.key_dim**-0.5)
        return Call(form, "softmax_sum", score, v, HEADS, dropout=_dropout(RANKED_NODES, v.device))

    def _form(self, draw: Draw) -> Ranked:
        q, k = _features(draw, RANKED_NODES, self.ranking_dim, self.ranking_dim)
        cells, mask = RANKED_NODES - 1, _mask(RANKED_NODES, q.device)
        return Ranked(
            sensors=RANKED_NODES,
            updates=RANKED_NODES,
            global_tokens=1,
            sensor_mask=mask,
            update_mask=mask,
            q=q,
            k=k,
            amount=0.3,
            symmetrize="upper",  # the same code as "all", without its near-ties
            self_loops=True,
            binary=False,
            # Some gains are negative, which puts their edges on the floor.
            calibration=(1.25 + draw(cells, cells), 0.8 + draw(cells, cells)),
        )


PRESET_CASES = (
    TileCase("pattern", "softmax_sum", "dot", 32, 32, pattern=octagon()._json, biased=True),
    TopKCase("additive", ranking_dim=64, key_dim=64, value_dim=64, wide_sum=False),
)
"""What `graphattn doctor` tries."""


def _features(draw: Draw, nodes: int, *dims: int, narrow: bool = True) -> list[Tensor]:
    """A tensor for each of `dims`, laid out as a layer's `q`, `k` and `v` are."""
    return [draw(BATCH, nodes, HEADS, dim, features=narrow).transpose(1, 2) for dim in dims]


def _mask(nodes: int, device: torch.device) -> Tensor:
    return (torch.arange(BATCH * nodes, device=device) % 7 != 3).view(BATCH, nodes)


def _dropout(nodes: int, device: torch.device) -> Dropout:
    number = torch.arange(BATCH * HEADS * nodes, device=device).view(BATCH, HEADS, nodes)
    keys = (number * 2_654_435_761).int() | 1
    return Dropout(0.25, -(2**30), keys, keys[0, 0].flip(0))


def _grid(pattern: str) -> list[int]:
    if not pattern:
        return [NODES // 2]
    own = tables.decode(pattern)
    return [
        size + -size % (lattice.period(own.lattice, axis) if border == "wrap" else 1)
        for axis, (size, border) in enumerate(zip(_GRIDS[own.ndim], own.border, strict=True))
    ]
