"""One checked call of a primitive, as a back end receives it.

Features are `(batch, heads, nodes, dim)`. Those of the sensors may have fewer heads than the call,
each serving a group. Values on edges are `(batch or 1, heads or 1, edges)`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.forms.base import Form
from graphattn.core.forms.biases import Biases
from graphattn.core.scores.traced import Traced
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.padding import zeroed
from graphattn.core.tensors.precision import wide

NEGATIVE_SLOPE = 0.2

Change = Callable[[Tensor], Tensor]


class Changes(NamedTuple):
    """What to do to each kind of tensor that a score holds."""

    update: Change
    sensor: Change
    edges: Change
    table: Change


class Dot(NamedTuple):
    """Scores `qᵢ·kⱼ·scale`, plus either bias."""

    q: Tensor
    k: Tensor
    scale: float
    tables: Biases | None = None
    on_edges: Tensor | None = None

    @property
    def kind(self) -> str:
        return "dot"

    def changed(self, by: Changes) -> Dot:
        tables = None
        if self.tables is not None:
            tables = tuple([_unless_none(by.table, table) for table in self.tables])
        on_edges = _unless_none(by.edges, self.on_edges)
        return Dot(by.update(self.q), by.sensor(self.k), self.scale, tables, on_edges)


class Additive(NamedTuple):
    """Scores `LeakyReLU(updateᵢ + sensorⱼ) + on_edges`, from `(batch, heads, nodes)`."""

    update: Tensor
    sensor: Tensor
    on_edges: Tensor | None = None

    @property
    def kind(self) -> str:
        return "additive"

    def changed(self, by: Changes) -> Additive:
        on_edges = _unless_none(by.edges, self.on_edges)
        return Additive(by.update(self.update), by.sensor(self.sensor), on_edges)


class Leaky(NamedTuple):
    """Scores `vector·LeakyReLU(qᵢ + kⱼ) + on_edges`, on an edge list."""

    q: Tensor
    k: Tensor
    vector: Tensor | None
    """`(heads, dim)`. None stands for 1, where `dim` is 1."""
    slope: float
    on_edges: Tensor | None = None

    @property
    def kind(self) -> str:
        return "leaky"

    def changed(self, by: Changes) -> Leaky:
        vector, bias = _unless_none(by.table, self.vector), _unless_none(by.edges, self.on_edges)
        return Leaky(by.update(self.q), by.sensor(self.k), vector, self.slope, bias)

    def of_sums(self, sums: Tensor) -> Tensor:
        """From `qᵢ + kⱼ` as `(batch, heads, pairs, dim)` to the scores, less the bias."""
        leaky = torch.nn.functional.leaky_relu(sums, self.slope)
        return (leaky if self.vector is None else leaky * self.vector[:, None]).sum(-1)


class EdgeFeatures(NamedTuple):
    """Each edge of a list adds `to_keys·e` to its sensor's key, and `to_values·e` to its value."""

    features: Tensor
    """`(batch or 1, edges, edge_dim)`."""
    to_keys: Tensor | None
    """`(heads, dim, edge_dim)`."""
    to_values: Tensor | None


class Given(NamedTuple):
    """A user's scores or weights, one for each edge. Without any, the edges' own weights or 1."""

    on_edges: Tensor | None = None

    @property
    def kind(self) -> str:
        return "own" if self.on_edges is None else "given"

    def changed(self, by: Changes) -> Given:
        return Given(_unless_none(by.edges, self.on_edges))


Score = Dot | Additive | Leaky | Given


class Dropout(NamedTuple):
    """Which edges are dropped, as a rule that every back end and both passes can evaluate.

    Each node draws an odd 32-bit key, and an edge survives if the wrapping product of its two keys
    reaches `threshold`. So nothing is drawn or stored for each edge.
    """

    rate: float
    threshold: int
    update_keys: Tensor
    """int32 `(batch, heads, updates)`."""
    sensor_keys: Tensor
    """int32 `(sensors,)`."""

    def applied(self, alpha: Tensor, update_keys: Tensor, sensor_keys: Tensor) -> Tensor:
        """`alpha` after dropout, given the keys at the two ends of each of its entries."""
        return torch.where(update_keys * sensor_keys >= self.threshold, alpha / (1 - self.rate), 0)


def draw_dropout(rate: float, updates: tuple[int, ...], sensors: int, like: Tensor) -> Dropout:
    """`updates` is `(batch, heads, updates)`."""
    threshold = min(int(rate * 2**32), 2**32 - 1) - 2**31
    return Dropout(rate, threshold, draw_keys(updates, like), draw_keys((sensors,), like))


def draw_keys(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=like.device) | 1


class Call(NamedTuple):
    """`softmax_sum` and `weighted_sum` give `(batch, heads, updates, dim)`, `scores` gives
    `(batch, heads, edges)`, and `degrees` gives `(…, updates + sensors)`: in, and then out.
    """

    form: Form
    primitive: str
    score: Score
    v: Tensor
    """The values. A primitive that has none gives a stand-in, for the batch, device and dtype."""
    heads: int
    self_loops: bool = True
    """Whether a weighted sum counts the edge from a node to itself."""
    dropout: Dropout | None = None
    forced: bool = False
    """Whether the back end was named, so that no other may stand in for a second derivative."""
    features: EdgeFeatures | None = None
    log: list[Any] | None = None
    """Where each fused kernel that runs notes what it was given."""
    score_mod: Traced | None = None
    """It changes `q·k`, before any bias or weight is added."""
    sinks: Tensor | None = None
    """`(heads,)`: one more logit in each softmax, which has no value."""
    with_lse: bool = False
    """On a mask: whether the log-sum-exp of each query's logits follows its row of the result."""

    @property
    def is_custom(self) -> bool:
        """Whether it has any of the last three, which only `dot` can."""
        return self.score_mod is not None or self.sinks is not None or self.with_lse

    @property
    def key(self) -> tuple[str, str, str]:
        """The form, the primitive and the kind of score, as `record_paths` shows them."""
        return self.form.kind, self.primitive, "custom" if self.is_custom else self.score.kind

    @property
    def weighted(self) -> bool:
        """Whether the edges' own weights count: as factors, or in a softmax by their logarithm."""
        if self.primitive != "softmax_sum":
            return self.score.kind == "own"
        return self.score.kind != "dot" or not self.form.from_scores


def ungrouped(call: Call) -> Call:
    """`call` with all its heads in every tensor of features."""

    def whole(tensor: Tensor) -> Tensor:
        return with_heads(tensor, call.heads)

    score = call.score.changed(Changes(whole, whole, unchanged, unchanged))
    return call._replace(score=score, v=whole(call.v))


def prepared(call: Call) -> Call:
    """`call` in float32 or better and with all heads. Padding holds zeros, so it is unseen."""
    dtype = wide(call.v.dtype)

    def clean(tensor: Tensor, mask: Tensor | None) -> Tensor:
        return zeroed(with_heads(tensor.to(dtype), call.heads), mask)

    changes = Changes(
        update=lambda x: clean(x, call.form.update_mask),
        sensor=lambda x: clean(x, call.form.sensor_mask),
        edges=lambda x: x.to(dtype),
        table=lambda x: x.to(dtype),
    )
    sinks = _unless_none(changes.table, call.sinks)
    return call._replace(score=call.score.changed(changes), v=changes.sensor(call.v), sinks=sinks)


def _unless_none(change: Change, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else change(tensor)


def unchanged(tensor: Tensor) -> Tensor:
    return tensor
