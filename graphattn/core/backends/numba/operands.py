"""How the kernels of blocks and of Top-k read their inputs, and hand back the gradients."""

import ctypes
from collections.abc import Collection
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from graphattn.core.backends import fused
from graphattn.core.backends.inputs import CallInputs
from graphattn.core.backends.kernel import FEATURES
from graphattn.core.backends.numba.attention import (
    ADDITIVE,
    DOT,
    NO_SCORE,
    Dropout,
    Operands,
    Scratches,
)
from graphattn.core.backends.numba.blocks import LANES_OF_A_BLOCK, POINTERS
from graphattn.core.backends.numba.job import (
    NOWHERE,
    FloatsAt,
    Scratch,
    Strided,
    allocate,
    feature_rows,
    strided,
    whole_vectors,
)
from graphattn.core.backends.numba.pool import new_features
from graphattn.core.backends.numba.products import Products
from graphattn.core.backends.numba.simd import WIDTH

Inputs = TypeVar("Inputs", bound=CallInputs)

_ZERO = ctypes.c_float(0)
ZERO = Strided(FloatsAt(ctypes.addressof(_ZERO)), 0, 0, 0)
"""The same 0 for every node."""

_NO_DROPOUT = Dropout(0, 1.0, NOWHERE, NOWHERE)


class Tensors(Generic[Inputs]):
    """The common inputs as the kernels read them. It keeps any copies alive while they do."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.batch, self.heads = inputs, inputs.batch, inputs.heads
        self.updates, self.sensors = inputs.updates, inputs.sensors
        self.q, self.k, self.v = (
            None if x is None else feature_rows(x) for x in (inputs.q, inputs.k, inputs.v)
        )
        self.score = NO_SCORE if self.q is None else DOT
        if inputs.terms:
            self.score, (self.q, self.k) = ADDITIVE, (term[..., None] for term in inputs.terms)
        self.key_dim = 0 if self.q is None else self.q.shape[3]
        self.value_dim = 0 if self.v is None else self.v.shape[3]

    def dropout(self) -> Dropout:
        inputs = self.inputs
        if not inputs.keys:
            return _NO_DROPOUT
        own, theirs = (keys.view(torch.float32) for keys in inputs.keys)
        gain = 1 / (1 - inputs.rate) if inputs.rate < 1 else 0.0
        return Dropout(inputs.threshold, gain, strided(own), strided(theirs))

    def operands(self, products: Products, out: Tensor | None, dq: Tensor | None) -> Operands:
        inputs, heads = self.inputs, self.heads
        return Operands(
            self.score, int(inputs.softmax), inputs.scale, self.key_dim, self.value_dim,
            products, self.dropout(),
            strided(self.q, heads), strided(self.k, heads), strided(self.v, heads),
            strided(out), strided(dq),
        )  # fmt: skip

    def output(self, out: Tensor) -> Tensor:
        assert self.inputs.v is not None
        return narrowed(out, self.inputs.v.shape[3])

    def gradients(self, wanted: Collection[str], **full: Any) -> dict[str, Any]:
        """The `wanted` gradients from the kernel's, which have all samples, heads and lanes."""
        found: dict[str, Any] = {}
        if "terms" in wanted:
            pairs = zip(self.inputs.terms, (full["q"], full["k"]), strict=True)
            found["terms"] = [summed(rows[..., 0], term).contiguous() for term, rows in pairs]
        for name, gradient in full.items():
            if name in wanted:
                given = getattr(self.inputs, name)
                gradient = summed(gradient, given)
                found[name] = narrowed(gradient, given.shape[3]) if name in FEATURES else gradient
        return found


def summed(gradient: Tensor, given: Tensor) -> Tensor:
    """`gradient` summed over the samples and heads that share each of `given`'s."""
    if gradient.shape[1] != given.shape[1]:
        gradient = gradient.unflatten(1, (given.shape[1], -1)).sum(2)
    return gradient if gradient.shape[0] == given.shape[0] else gradient.sum(0, keepdim=True)


def narrowed(rows: Tensor, dim: int) -> Tensor:
    """The first `dim` features, laid out as `new_features`."""
    if rows.shape[3] == dim and rows.stride() == fused.row_strides(rows.shape):
        return rows
    return new_features(*rows.shape[:3], dim).copy_(rows[..., :dim])


def room(
    tasks: int, lanes: int, sensors: int, listed: int, dim: int, /, **others: tuple[int, int]
) -> tuple[Tensor, Scratches, dict[str, Scratch]]:
    """The memory of a launch: what `attention` needs, and the kernel's `others`."""
    lanes, dim = min(whole_vectors(lanes), LANES_OF_A_BLOCK), max(dim, WIDTH)
    memory, scratch = allocate(
        tasks,
        blank=(3, dim),
        vectors=(2, lanes),
        strips=(3, sensors * WIDTH),
        update_rows=(_with_upcoming(lanes), 0),
        result_rows=(_with_upcoming(lanes), 0),
        sensor_rows=(_with_upcoming(listed), 0),
        sum_rows=(_with_upcoming(listed), 0),
        alpha=(lanes, sensors),
        d_alpha=(lanes, sensors),
        spare=(lanes, dim),
        **others,
    )
    return memory, Scratches(*map(scratch.pop, Scratches._fields)), scratch


def _with_upcoming(rows: int) -> int:
    """The length of the two tables that `gather` fills."""
    return 2 * (rows + -rows % POINTERS)
