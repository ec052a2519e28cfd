"""A sum over edges in the order given, for a list so short that sorting it would take longer."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphattn.core.backends.kernel import has_memory
from graphattn.core.backends.numba.job import FloatsAt, IntsAt, floats_at, ints_at
from graphattn.core.backends.numba.launch import launch
from graphattn.core.backends.numba.simd import WIDTH, add_to, load, present
from graphattn.core.forms.edges import check_ends
from graphattn.core.tensors.tracing import is_eager


class Job(NamedTuple):
    tasks: int
    edges: int
    sensors: int
    updates: int
    dim: int
    sensor: IntsAt
    update: IntsAt
    weights: FloatsAt
    x: FloatsAt
    out: FloatsAt
    outside: IntsAt
    """Set to 1 if a node's number is out of range."""


def summed(x: Tensor, index: Tensor, weights: Tensor | None, updates: int) -> Tensor:
    """`out[index[1]] += weights·x[index[0]]`, in float32. The weights get no gradient."""
    out: Tensor = _Sum.apply(x, index.contiguous(), weights, updates, 0)
    return out


class _Sum(torch.autograd.Function):
    """Its backward pass is the same sum, from the other row of `index`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor, weights: Tensor | None, updates: int, row: int
    ) -> Tensor:
        ctx.save_for_backward(index, weights)
        ctx.sensors, ctx.row = x.shape[0], row
        x, out, edges = x.contiguous(), x.new_empty(updates, x.shape[1]), index.shape[1]
        weights = None if weights is None else weights.contiguous()
        ends = [IntsAt(ints_at(index) + 8 * edges * own) for own in (row, 1 - row)]
        outside = ctypes.c_int64(0)
        tensors = (
            floats_at(weights),
            floats_at(x),
            floats_at(out),
            IntsAt(ctypes.addressof(outside)),
        )
        launch(kernel, Job(1, edges, ctx.sensors, updates, x.shape[1], ends[0], ends[1], *tensors))
        if outside:
            check_ends(index.flip(0) if row else index, ctx.sensors, updates)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        index, weights = ctx.saved_tensors
        if is_eager(d_out) and has_memory(d_out):
            d_x = _Sum.apply(d_out, index, weights, ctx.sensors, 1 - ctx.row)
        else:  # as for the batch of gradients of a vectorised Jacobian
            heard = d_out[index[1 - ctx.row]] * (1 if weights is None else weights[:, None])
            d_x = d_out.new_zeros(ctx.sensors, d_out.shape[1]).index_add(0, index[ctx.row], heard)
        return d_x, None, None, None, None


def kernel(jobs: Any, task: int) -> None:
    job = jobs[0]
    dim, whole = job.dim, job.dim - job.dim % WIDTH
    for i in range(job.updates * dim):
        job.out[i] = 0
    for edge in range(job.edges):
        sensor, update = job.sensor[edge], job.update[edge]
        if 0 <= sensor < job.sensors and 0 <= update < job.updates:
            weight = job.weights[edge] if present(job.weights) else np.float32(1)
            for column in range(0, whole, WIDTH):
                add_to(job.out, update * dim + column, weight * load(job.x, sensor * dim + column))
            for column in range(whole, dim):
                job.out[update * dim + column] += weight * job.x[sensor * dim + column]
        else:
            job.outside[0] = 1
