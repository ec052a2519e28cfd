"""A sum whose weights never change, as GCN's. Its backward pass sums over the reversed edges."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphattn.core.backends.call import Call
from graphattn.core.backends.kernel import has_memory
from graphattn.core.backends.numba.edge_steps import at, cut, rows_from
from graphattn.core.backends.numba.gathered import Listed, mix
from graphattn.core.backends.numba.job import FloatsAt, IntsAt, floats_at, ints_at, skip
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.pool import new_strided
from graphattn.core.backends.numba.simd import WIDTH, advance
from graphattn.core.backends.sorting import sorted_edges
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.tensors.tracing import is_eager

_FLOATS_OF_A_TASK = 2**16


class Job(NamedTuple):
    tasks: int
    batch: int
    sensors: int
    updates: int
    dim: int
    """That of all the heads together."""
    starts: IntsAt
    sensor: IntsAt
    weights: FloatsAt
    zeros: FloatsAt
    v: FloatsAt
    out: FloatsAt


def suits(call: Call) -> bool:
    assert isinstance(call.form, Edges)
    return call.form.lasting and is_eager(call.v) and call.heads * call.v.shape[3] % WIDTH == 0


def run(call: Call) -> Tensor:
    form = call.form
    assert isinstance(form, Edges)
    out: Tensor = _Sum.apply(call.v.float(), form.edges, form.values, form.updates)
    return out


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, edges: EdgeList, weights: Tensor, updates: int) -> Tensor:
        batch, heads, sensors, dim = v.shape
        ctx.graph, width = (edges, weights, sensors, updates), heads * dim
        rows, zeros = v.transpose(1, 2).contiguous(), v.new_zeros(width)
        out = new_strided((batch, heads, updates, dim), (updates * width, dim, width, 1))
        starts, sensor = map(ints_at, edges.by_update(updates, v.device))
        tasks = task_count(batch * weights.shape[0] * width // _FLOATS_OF_A_TASK)
        floats = map(floats_at, (weights, zeros, rows, out))
        launch(kernel, Job(tasks, batch, sensors, updates, width, starts, sensor, *floats))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        edges, weights, sensors, updates = ctx.graph
        sensor, update = edges.on(d_out.device)
        if not (is_eager(d_out) and has_memory(d_out)):  # as in a vectorised Jacobian
            zeros = d_out.new_zeros(*d_out.shape[:2], sensors, d_out.shape[3])
            return zeros.index_add(2, sensor, d_out[:, :, update] * weights[:, None]), *[None] * 3

        def reverse() -> tuple[EdgeList, Tensor]:
            turned = sorted_edges(torch.stack([update, sensor]), updates, sensors)
            return turned, weights[turned.place]

        return _Sum.apply(d_out, *edges.plans.get("reversed", reverse), sensors), *[None] * 3


def kernel(jobs: Any, task: int) -> None:
    job = jobs[0]
    first = cut(job.starts, job.updates, task, job.tasks)
    stop, one_head = cut(job.starts, job.updates, task + 1, job.tasks), np.int64(1)
    zeros, weights = rows_from(job.zeros, 0, 0, job.dim), rows_from(job.weights, 1, 0, 1)
    for sample in range(job.batch):
        v = rows_from(advance(job.v, sample * job.sensors * job.dim), job.dim, 0, job.dim)
        out = rows_from(advance(job.out, sample * job.updates * job.dim), job.dim, 0, job.dim)
        for node in range(first, stop):
            start = job.starts[node]
            heard = Listed(skip(job.sensor, start), job.starts[node + 1] - start, one_head)  # type: ignore[arg-type]
            mix(at(out, node), zeros, at(weights, start), v, heard)
