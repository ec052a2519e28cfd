"""A sum whose weights never change, as GCN's. Its backward pass sums over the reversed edges."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.call import Call
from graphattn.core.backends.kernel import has_memory
from graphattn.core.backends.numba.edge_steps import cut
from graphattn.core.backends.numba.job import FloatsAt, IntsAt, floats_at, ints_at
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.pool import new_features
from graphattn.core.backends.numba.simd import (
    LINE,
    WIDTH,
    Floats,
    advance,
    inlined,
    load,
    prefetch,
    splat,
    store,
)
from graphattn.core.backends.sorting import sorted_edges
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.tensors.tracing import is_eager

_FLOATS_OF_A_TASK = 2**16
_WIDE = 4 * WIDTH
_EDGES_AHEAD = 24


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
        rows = v.transpose(1, 2).contiguous()
        out = new_features(batch, heads, updates, dim)
        starts, sensor = map(ints_at, edges.by_update(updates, v.device))
        tasks = task_count(batch * weights.shape[0] * width // _FLOATS_OF_A_TASK)
        floats = map(floats_at, (weights, rows, out))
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
    stop, wide = cut(job.starts, job.updates, task + 1, job.tasks), job.dim - job.dim % _WIDE
    for sample in range(job.batch):
        v = advance(job.v, sample * job.sensors * job.dim)
        for node in range(first, stop):
            out = advance(job.out, (sample * job.updates + node) * job.dim)
            for column in range(0, wide, _WIDE):
                _sum_four_vectors(advance(out, column), advance(v, column), job, node)
            for column in range(wide, job.dim, WIDTH):
                _sum_one_vector(advance(out, column), advance(v, column), job, node)


@inlined
def _sum_four_vectors(out: Floats, v: Floats, job: Any, node: int) -> None:
    a = b = c = d = splat(0)
    last = job.starts[job.updates] - 1
    for edge in range(job.starts[node], job.starts[node + 1]):
        upcoming = job.sensor[min(edge + _EDGES_AHEAD, last)] * job.dim
        for column in range(0, _WIDE, LINE):
            prefetch(v, upcoming + column)
        weight, row = job.weights[edge], job.sensor[edge] * job.dim
        a += weight * load(v, row)
        b += weight * load(v, row + WIDTH)
        c += weight * load(v, row + 2 * WIDTH)
        d += weight * load(v, row + 3 * WIDTH)
    store(out, 0, a)
    store(out, WIDTH, b)
    store(out, 2 * WIDTH, c)
    store(out, 3 * WIDTH, d)


@inlined
def _sum_one_vector(out: Floats, v: Floats, job: Any, node: int) -> None:
    total = splat(0)
    for edge in range(job.starts[node], job.starts[node + 1]):
        total += job.weights[edge] * load(v, job.sensor[edge] * job.dim)
    store(out, 0, total)
