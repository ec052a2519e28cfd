"""Checks on the primitives' input. They all happen here, once, before any back end runs."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor

from graphattn.core.backends.call import NEGATIVE_SLOPE, Additive, Call, Dot, EdgeFeatures, Leaky
from graphattn.core.forms.base import Form
from graphattn.core.forms.biases import bias_matrix, checked_biases
from graphattn.core.scores.tracing import trace_score
from graphattn.core.tensors.checks import (
    check_alike,
    check_device,
    check_features,
    check_floating,
    check_groups,
    check_planes,
)
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Bias = Tensor | Sequence[Tensor] | ScoreMod
Features = tuple[Tensor, Tensor | None, Tensor | None]


def check_nodes(form: Form, side: str, name: str, tensor: Tensor, ndim: int = 4) -> None:
    """`tensor` holds features of the `"sensor"` or the `"update"` nodes."""
    check_features(name, tensor, ndim)
    if tensor.shape[2] != (nodes := form.sensors if side == "sensor" else form.updates):
        raise InputError(
            f"{name} has {tensor.shape[2]:,} tokens but {form.describe(side)} has {nodes:,}"
        )


def check_fits(form: Form, v: Tensor, heads: int) -> None:
    """The graph's tensors suit these values, and a result with so many heads."""
    check_groups("v", v, "the result", heads)
    tensors, follows = form.batch_tensors(), form.kind == "mask" and form.values is None
    for name, tensor in tensors.items():
        if not (follows and name == "the graph"):  # a mask goes to the features' device
            check_device(name, tensor, "v", v)
    check_planes(tensors, v, heads)


def dot_score(
    form: Form, q: Tensor, k: Tensor, scale: float | None, bias: Bias | None = None
) -> Dot:
    check_nodes(form, "update", "q", q)
    check_nodes(form, "sensor", "k", k)
    check_alike("k", k, "q", q, "batch", "head_dim")
    check_groups("k", k, "q", q.shape[1])
    if scale is None:
        scale = pinned(q.shape[-1:])[0] ** -0.5
    elif not torch.compiler.is_compiling() and not (
        isinstance(scale, Real) and math.isfinite(scale)
    ):
        raise InputError(f"scale must be a finite number, got {scale!r}; to learn one, multiply q")
    if bias is None or callable(bias):
        return Dot(q, k, float(scale))
    tables = checked_biases(form, bias, pinned(q.shape[1:2])[0])
    _check_tables(tables, q)
    if form.kind == "mask":
        check_planes({"bias": bias_matrix(form, tables)}, q, q.shape[1])
    return Dot(q, k, float(scale), tables)


def customised(
    call: Call, bias: Bias | None, score_mod: ScoreMod | None = None, sinks: Tensor | None = None
) -> Call:
    """`call` with a score and sinks. `bias` counts here if it is a function."""
    if callable(bias):
        first = score_mod or (lambda score, *indices: score)
        score_mod = lambda score, *indices: bias(first(score, *indices), *indices)  # noqa: E731
    if score_mod is None and sinks is None:
        return call
    if sinks is not None:
        if not isinstance(sinks, Tensor) or sinks.shape != (call.heads,):
            given = tuple(sinks.shape) if isinstance(sinks, Tensor) else type(sinks).__name__
            raise InputError(f"sinks must have shape (heads,) = {(call.heads,)}, got {given}")
        check_floating("sinks", sinks)
        check_device("sinks", sinks, "v", call.v)
    traced = None if score_mod is None else trace_score(score_mod, call.v)
    return call._replace(score_mod=traced, sinks=sinks)


def additive_score(
    form: Form, terms: Sequence[Tensor], v: Tensor, slope: float | None, has_features: bool
) -> Additive | Leaky:
    if not isinstance(terms, tuple | list) or len(terms) not in (2, 3):
        raise InputError(
            "additive= takes two tensors, the update term and the sensor term, or three: q, k and "
            "a vector for each head"
        )
    if not (slope is None or torch.compiler.is_compiling() or isinstance(slope, Real)):
        raise InputError(f"negative_slope must be a number, got {slope!r}")
    slope = NEGATIVE_SLOPE if slope is None else float(slope)
    if len(terms) == 3:
        q, k = dot_score(form, terms[0], terms[1], None)[:2]
        check_alike("v", v, "q", q, "batch")
        _check_shape("the vector of additive=", terms[2], "heads, head_dim", q.shape[1::2], v)
        return Leaky(q, k, terms[2], slope)
    for side, term in zip(("update", "sensor"), terms, strict=True):
        check_nodes(form, side, f"the {side} term", term, ndim=3)
        check_alike(f"the {side} term", term, "v", v, "batch")
    check_groups("the sensor term", terms[1], "the update term", terms[0].shape[1])
    if slope == NEGATIVE_SLOPE and not has_features:
        return Additive(terms[0], terms[1])
    return Leaky(terms[0][..., None], terms[1][..., None], None, slope)


def checked_features(call: Call, given: Features) -> EdgeFeatures:
    check_shared(call.form, "edge_features=")
    if not isinstance(given, tuple | list) or len(given) != 3 or not isinstance(given[0], Tensor):
        raise InputError("edge_features= takes three tensors: (features, to_keys, to_values)")
    (features, to_keys, to_values), score, v = given, call.score, call.v
    if to_keys is None and to_values is None:
        raise InputError("edge_features= needs to_keys, to_values or both, got None for each")
    features = features[None] if features.ndim == 2 else features
    width = max(features.shape[-1], 1) if features.ndim else 1
    shape = 1 if features.shape[:1] == (1,) else v.shape[0], call.form.edge_count(), width
    _check_shape("the edges' features", features, "batch, edges, edge_dim", shape, v)
    axes = "heads, head_dim, edge_dim"
    if to_values is not None:
        _check_shape("to_values", to_values, axes, (call.heads, v.shape[3], width), v)
    if to_keys is not None:
        if not isinstance(score, Dot | Leaky):
            raise InputError(
                "scores= has no keys for edge features to add to; give to_keys as None"
            )
        _check_shape("to_keys", to_keys, axes, (call.heads, score.k.shape[3], width), v)
    return EdgeFeatures(features, to_keys, to_values)


def _check_shape(name: str, tensor: object, axes: str, shape: Sequence[int], v: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tuple(tensor.shape) != tuple(shape):
        given = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InputError(f"{name} must have shape ({axes}) = {tuple(shape)}, got {given}")
    check_floating(name, tensor)
    check_device(name, tensor, "v", v)


def edge_values(form: Form, name: str, values: object, v: Tensor) -> Tensor:
    """`values` as `(batch or 1, heads or 1, edges)`."""
    check_shared(form, name)
    edges = form.edge_count()
    if not isinstance(values, Tensor) or values.ndim not in (2, 3) or values.shape[-1] != edges:
        given = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"{name} must have shape (heads, edges) or (batch, heads, edges), and the graph has "
            f"{edges:,} edges, got {given}"
        )
    check_floating(name, values)
    check_device(name, values, "v", v)
    return values if values.ndim == 3 else values[None]


def check_shared(form: Form, name: str) -> None:
    if not form.shared:
        raise InputError(
            f"{name} needs a graph whose edges the whole batch shares, such as a pattern or an "
            f"edge list, got one of the form {form.kind!r}, which differs from sample to sample"
        )


def _check_tables(tables: object, q: Tensor) -> None:
    if isinstance(tables, Tensor):
        check_floating("bias", tables)
        check_device("bias", tables, "q", q)
    elif isinstance(tables, tuple):
        for table in tables:
            _check_tables(table, q)
