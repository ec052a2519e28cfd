"""Small calls that compile to the same kernels as a user's call, for the first-use check."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.backends.call import Additive, Call, Dot
from graphattn.graphs import tables
from graphattn.graphs.tiles import TileGraph, pattern_graph
from graphattn.graphs.topk import TopKGraph
from graphattn.patterns import Pattern

BATCH, HEADS = 5, 2
_MOST_NODES, _MOST_GLOBAL_TOKENS = 256, 3

Draw = Callable[..., Tensor]
"""`draw(*shape, features=False)`: a random tensor whose gradient the check compares."""


class TileCase(NamedTuple):
    key_dim: int
    value_dim: int
    updates: int
    sensors: int
    global_tokens: int
    biased: bool
    masked: bool

    def title(self) -> str:
        return f"pattern + dot ({self.updates}×{self.sensors} cells, head size {self.key_dim})"

    def call(self, draw: Draw) -> Call:
        sensors = max(self.sensors, self.updates)
        pattern = Pattern.from_ascii("U" * self.updates + "s" * (sensors - self.updates), ndim=1)
        graph = pattern_graph(pattern, self.updates + sensors + 3, self.global_tokens)
        q, k, v = _features(self, graph.nodes, draw)
        biases = None
        if self.biased:
            biases = graph.group_biases(draw(HEADS, self.updates, sensors), HEADS)
        if self.masked:
            place = torch.arange(BATCH * graph.nodes, device=v.device)
            graph = graph.masked((place % 7 != 3).view(BATCH, -1))
        return Call(graph, v, Dot(q, k, biases))


class TopKCase(NamedTuple):
    key_dim: int
    value_dim: int
    nodes: int
    symmetrize: str
    self_loops: bool
    binary: bool
    calibrated: bool

    def title(self) -> str:
        return f"Top-k + gat ({self.nodes} nodes, head size {self.key_dim})"

    def call(self, draw: Draw) -> Call:
        q, k, v = _features(self, self.nodes, draw)
        terms = Additive(draw(BATCH, HEADS, self.nodes), draw(BATCH, HEADS, self.nodes))
        calibration = None
        if self.calibrated:  # some gains are negative, which puts their edges on the floor
            calibration = 1.25 + draw(self.nodes, self.nodes), 0.8 + draw(self.nodes, self.nodes)
        graph = TopKGraph(
            nodes=self.nodes,
            q=q,
            k=k,
            amount=0.3,
            symmetrize=self.symmetrize,
            self_loops=self.self_loops,
            binary=self.binary,
            calibration=calibration,
        )
        return Call(graph, v, terms)


Case = TileCase | TopKCase
PRESET_CASES = (
    TileCase(32, 32, 12, 24, global_tokens=0, biased=True, masked=False),
    TopKCase(64, 64, 256, "all", self_loops=True, binary=False, calibrated=True),
)


def fields_like(call: Call) -> list[tuple[int | str, ...]]:
    """The fields of the cases that stand for `call`, as constants to `torch.compile`."""
    graph, scores, value_dim = call.graph, call.scores, operator.index(call.v.shape[-1])
    if isinstance(graph, TopKGraph):
        sizes = operator.index(graph.q.shape[-1]), value_dim, _few(graph.nodes)
        options = graph.symmetrize, graph.self_loops, graph.binary, graph.calibration is not None
        return [(*sizes, *options)]
    assert isinstance(graph, TileGraph)
    assert isinstance(scores, Dot)
    dims = operator.index(scores.q.shape[-1]), value_dim
    leaders = min(graph.global_tokens, _MOST_GLOBAL_TOKENS)
    return [
        (*dims, _few(rows), _few(columns), leaders, bool(scores.biases), graph.mask is not None)
        for _, rows, columns in tables.kernel_shapes(graph.pattern, graph.grid)
    ]


def _few(nodes: int) -> int:
    return min(operator.index(nodes), _MOST_NODES)


def _features(case: Case, nodes: int, draw: Draw) -> list[Tensor]:
    """`q`, `k` and `v`, laid out as a layer's are."""
    dims = (case.key_dim, case.key_dim, case.value_dim)
    return [draw(BATCH, nodes, HEADS, dim, features=True).transpose(1, 2) for dim in dims]
