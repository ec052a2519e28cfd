"""The kernel that finds, for each list of sensors and each feature, who has the largest value."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba.job import (
    IntsAt,
    Strided,
    in_vectors,
    ints_at,
    plane,
    skip,
    strided,
)
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.simd import (
    WIDTH,
    Floats,
    Vector,
    advance,
    load,
    splat,
    step,
    store,
    where,
)


class Inputs(NamedTuple):
    v: Tensor
    sensor: Tensor
    """`(batch or 1, heads or 1, entries)`, with −1 for none."""
    starts: Tensor


class Job(NamedTuple):
    tasks: int
    batch: int
    heads: int
    lists: int
    dim: int
    v: Strided
    sensor: IntsAt
    sensor_by_sample: int
    sensor_by_head: int
    starts: IntsAt
    winners: Strided


def _find(inputs: Inputs) -> list[Tensor]:
    v, sensor, starts = in_vectors(inputs.v), inputs.sensor.contiguous(), inputs.starts.contiguous()
    (batch, heads, _, dim), lists = v.shape, len(starts) - 1
    winners = v.new_empty(batch, heads, lists, dim)
    by_sample, by_head, _ = sensor.expand(batch, heads, -1).stride()
    job = Job(
        tasks=task_count(batch * heads * lists),
        batch=batch,
        heads=heads,
        lists=lists,
        dim=dim,
        v=strided(v),
        sensor=ints_at(sensor),
        sensor_by_sample=by_sample,
        sensor_by_head=by_head,
        starts=ints_at(starts),
        winners=strided(winners),
    )
    launch(kernel, job)
    return [
        winners[..., : inputs.v.shape[3]].to(torch.int64, memory_format=torch.contiguous_format)
    ]


def _new_results(inputs: Inputs) -> list[Tensor]:
    batch, heads, _, dim = inputs.v.shape
    return [inputs.starts.new_empty(batch, heads, inputs.starts.shape[0] - 1, dim)]


def kernel(jobs: Any, task: int) -> None:
    job = jobs[0]
    rows = job.batch * job.heads * job.lists
    for row in range(rows * task // job.tasks, rows * (task + 1) // job.tasks):
        sample, head = row // job.lists // job.heads, row // job.lists % job.heads
        own = row % job.lists
        start, count = job.starts[own], job.starts[own + 1] - job.starts[own]
        sensors = skip(
            job.sensor, sample * job.sensor_by_sample + head * job.sensor_by_head + start
        )
        values = plane(job.v, sample, head)
        winners = advance(plane(job.winners, sample, head), own * job.winners.node)
        for lane in range(0, job.dim, WIDTH):
            store(winners, lane, _winner(advance(values, lane), job.v.node, sensors, count))


@step
def _winner(values: Floats, stride: int, sensors: IntsAt, count: int) -> Vector:
    peak, winner = splat(-math.inf), splat(math.inf)
    for entry in range(count):
        sensor = sensors[entry]
        if sensor >= 0:
            value, number = load(values, sensor * stride), splat(sensor)
            value = where(value < math.inf, value, math.inf)  # also for a NaN
            wins = (value > peak) | ((value == peak) & (number < winner))
            peak, winner = where(value > peak, value, peak), where(wins, number, winner)
    return where(winner < math.inf, winner + 1, 0)


KERNEL = Kernel("cpu_maxima", Inputs, _find, lambda *unused: {}, _new_results)
