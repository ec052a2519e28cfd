"""One checked call of a primitive, as a back end receives it.

A back end is a module with two functions: `refusal(call)` returns why it cannot run the call, or
None, and `run(call)` returns `(batch, heads, nodes, head_dim)` in any floating-point dtype.
Autocast is off inside `run`, and sums are taken in float32 or better.
"""

from typing import NamedTuple

from torch import Tensor

from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import widened
from graphattn.graphs.tiles import Biases

NEGATIVE_SLOPE = 0.2


class Dot(NamedTuple):
    """Scores `qᵢ·kⱼ/√d + bias`. They ignore the edges' weights."""

    q: Tensor
    k: Tensor
    biases: Biases | None


class Additive(NamedTuple):
    """Scores `log wᵢⱼ + LeakyReLU(updateᵢ + sensorⱼ)`; both terms are `(batch, heads, nodes)`."""

    update: Tensor
    sensor: Tensor


class Call(NamedTuple):
    graph: Graph
    v: Tensor
    scores: Dot | Additive | None
    """What a softmax-weighted sum ranks by; None for a plain weighted sum."""
    self_loops: bool = True
    """Whether a plain weighted sum counts the edge from a node to itself."""
    dropout: float = 0.0


def prepared(call: Call) -> Call:
    """`call` in float32 or better, with zeros at padded nodes so that what they hold is unseen."""
    mask, dtype = call.graph.mask, widened(call.v).dtype

    def clean(tensor: Tensor) -> Tensor:
        if mask is None:
            return tensor.to(dtype)
        padding = ~mask[:, None, :, None] if tensor.ndim == 4 else ~mask[:, None]
        return tensor.to(dtype).masked_fill(padding, 0)

    scores = call.scores
    if isinstance(scores, Dot):
        biases = scores.biases and tuple(b if b is None else b.to(dtype) for b in scores.biases)
        scores = Dot(clean(scores.q), clean(scores.k), biases)
    elif scores is not None:
        scores = Additive(clean(scores.update), clean(scores.sensor))
    return Call(call.graph, clean(call.v), scores, call.self_loops, call.dropout)
