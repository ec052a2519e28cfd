"""Small calls that compile to the same kernels as a user's call, for the first-use check."""

import operator
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graphattn.backends.call import Additive, Call, Dot
from graphattn.forms.ranked import Ranked
from graphattn.forms.tiles import Tiles, lay_out
from graphattn.patterns import Pattern

BATCH, HEADS = 5, 2
_MOST_NODES, _MOST_GLOBAL_TOKENS = 256, 3

Draw = Callable[..., Tensor]
"""`draw(*shape, features=False)`: a random tensor whose gradient the check compares."""


Fields = list[tuple[int | str, ...]]


class Case(Protocol):
    """A small call that stands for all those which compile to the same kernels."""

    @staticmethod
    def fields_like(call: Call) -> Fields:
        """The fields of the cases that stand for `call`, as constants to `torch.compile`."""

    def title(self) -> str: ...

    def call(self, draw: Draw) -> Call: ...


class TileCase(NamedTuple):
    key_dim: int
    value_dim: int
    updates: int
    sensors: int
    global_tokens: int
    biased: bool
    masked: bool

    @staticmethod
    def fields_like(call: Call) -> Fields:
        form, score = call.form, call.score
        assert isinstance(form, Tiles)
        assert isinstance(score, Dot)
        dims = operator.index(score.q.shape[-1]), operator.index(call.v.shape[-1])
        leaders = min(operator.index(form.global_tokens), _MOST_GLOBAL_TOKENS)
        return [
            (*dims, _few(rows), _few(columns), leaders, bool(score.tables), form.masked)
            for _, rows, columns in form.kernel_shapes()
        ]

    def title(self) -> str:
        return f"pattern + dot ({self.updates}×{self.sensors} cells, head size {self.key_dim})"

    def call(self, draw: Draw) -> Call:
        sensors = max(self.sensors, self.updates)
        pattern = Pattern.from_ascii("U" * self.updates + "s" * (sensors - self.updates), ndim=1)
        form = lay_out(pattern._json, [self.updates + sensors + 3], None, self.global_tokens)
        q, k, v = _features(self, form.sensors, draw)
        biases = None
        if self.biased:
            biases = form.group_biases(draw(HEADS, self.updates, sensors), HEADS)
        if self.masked:
            place = torch.arange(BATCH * form.sensors, device=v.device)
            mask = (place % 7 != 3).view(BATCH, -1)
            form = form.with_masks(mask, mask)
        return Call(form, "softmax_sum", Dot(q, k, self.key_dim**-0.5, biases), v, HEADS)


class TopKCase(NamedTuple):
    key_dim: int
    value_dim: int
    nodes: int
    symmetrize: str
    self_loops: bool
    binary: bool
    calibrated: bool

    @staticmethod
    def fields_like(call: Call) -> Fields:
        form = call.form
        assert isinstance(form, Ranked)
        dims = operator.index(form.q.shape[-1]), operator.index(call.v.shape[-1])
        options = form.symmetrize, form.self_loops, form.binary, form.calibration is not None
        return [(*dims, _few(form.sensors), *options)]

    def title(self) -> str:
        return f"Top-k + gat ({self.nodes} nodes, head size {self.key_dim})"

    def call(self, draw: Draw) -> Call:
        q, k, v = _features(self, self.nodes, draw)
        terms = Additive(draw(BATCH, HEADS, self.nodes), draw(BATCH, HEADS, self.nodes))
        calibration = None
        if self.calibrated:  # some gains are negative, which puts their edges on the floor
            calibration = 1.25 + draw(self.nodes, self.nodes), 0.8 + draw(self.nodes, self.nodes)
        form = Ranked(
            sensors=self.nodes,
            updates=self.nodes,
            q=q,
            k=k,
            amount=0.3,
            symmetrize=self.symmetrize,
            self_loops=self.self_loops,
            binary=self.binary,
            calibration=calibration,
        )
        return Call(form, "softmax_sum", terms, v, HEADS)


PRESET_CASES: tuple[Case, ...] = (
    TileCase(32, 32, 12, 24, global_tokens=0, biased=True, masked=False),
    TopKCase(64, 64, 256, "all", self_loops=True, binary=False, calibrated=True),
)


def _few(nodes: int) -> int:
    return min(operator.index(nodes), _MOST_NODES)


def _features(case: TileCase | TopKCase, nodes: int, draw: Draw) -> list[Tensor]:
    """`q`, `k` and `v`, laid out as a layer's are."""
    dims = (case.key_dim, case.key_dim, case.value_dim)
    return [draw(BATCH, nodes, HEADS, dim, features=True).transpose(1, 2) for dim in dims]
