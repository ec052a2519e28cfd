"""Checks on the primitives' input. They all happen here, once, before any back end runs."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from graphattn.core.backends.call import Additive, Dot
from graphattn.core.forms.base import Form
from graphattn.core.tensors.checks import (
    check_alike,
    check_device,
    check_features,
    check_floating,
    check_groups,
)
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError

Bias = Tensor | Sequence[Tensor]


def check_nodes(form: Form, side: str, name: str, tensor: Tensor, ndim: int = 4) -> None:
    """`tensor` holds features of the `"sensor"` or the `"update"` nodes."""
    check_features(name, tensor, ndim)
    if tensor.shape[2] != (nodes := form.sensors if side == "sensor" else form.updates):
        raise InputError(
            f"{name} has {tensor.shape[2]:,} tokens but {form.describe(side)} has {nodes:,}"
        )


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
    if bias is None:
        return Dot(q, k, float(scale))
    tables = form.group_biases(bias, pinned(q.shape[1:2])[0])
    _check_tables(tables, q)
    return Dot(q, k, float(scale), tables)


def additive_score(form: Form, terms: tuple[Tensor, Tensor], v: Tensor) -> Additive:
    if not isinstance(terms, tuple | list) or len(terms) != 2:
        raise InputError("additive= takes two tensors: the update term and the sensor term")
    for side, term in zip(("update", "sensor"), terms, strict=True):
        check_nodes(form, side, f"the {side} term", term, ndim=3)
        check_alike(f"the {side} term", term, "v", v, "batch")
    check_groups("the sensor term", terms[1], "the update term", terms[0].shape[1])
    return Additive(*terms)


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
