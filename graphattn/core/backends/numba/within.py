"""Top-k within a pattern: setting up the kernels that pick among its edges."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.call import Call
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import edges
from graphattn.core.backends.numba import within_kernels as kernels
from graphattn.core.backends.numba.job import ints_at
from graphattn.core.backends.numba.launch import Kernel as Pass
from graphattn.core.backends.numba.launch import launch, task_count
from graphattn.core.backends.numba.pool import new_floats
from graphattn.core.backends.numba.simd import WIDTH
from graphattn.core.forms.picking import picks_of_each
from graphattn.core.forms.ranked import Ranked
from graphattn.core.forms.within import candidates, plan_of


class Inputs(NamedTuple):
    scores: Tensor
    starts: Tensor
    sensors: Tensor
    sources: Tensor
    picks: Tensor
    update_mask: Tensor | None
    sensor_mask: Tensor | None
    leaders: int
    self_loops: bool
    binary: bool


def forward(inputs: Inputs) -> list[Tensor]:
    """The weights, and the marks that they come from."""
    batch, heads, count = inputs.scores.shape
    weights, marks = (new_floats(batch, heads, count + spare) for spare in (0, 1))
    _launch(kernels.forward, inputs, marks.zero_(), weights, None)
    return [weights, marks]


def backward(
    inputs: Inputs, d_weights: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Tensor]:
    d_scores = new_floats(*inputs.scores.shape).zero_()
    _launch(kernels.backward, inputs, kept[0].contiguous(), d_weights.contiguous(), d_scores)
    return {"scores": d_scores}


def _launch(
    kernel: Pass, x: Inputs, marks: Tensor, weights: Tensor, d_scores: Tensor | None
) -> None:
    batch, heads, count = x.scores.shape
    tasks, backwards = task_count(batch * heads), d_scores is not None
    d_marks = 1, count + WIDTH if backwards else 0
    _memory, scratch = edges.room(tasks, x.starts, count, 1, 0, d_marks=d_marks)
    real_updates, real_sensors = map(edges.as_numbers, (x.update_mask, x.sensor_mask))
    job = kernels.Job(
        tasks=tasks,
        planes=batch * heads,
        heads=heads,
        updates=len(x.starts) - 1,
        edges=count,
        starts=ints_at(x.starts),
        sensors=ints_at(x.sensors),
        sources=ints_at(x.sources),
        picks=ints_at(x.picks),
        leaders=x.leaders,
        self_loops=int(x.self_loops),
        binary=int(x.binary),
        real_updates=edges.features(real_updates, heads),
        real_sensors=edges.features(real_sensors, heads),
        scores=edges.features(x.scores, heads),
        marks=edges.features(marks, heads),
        weights=edges.features(weights, heads),
        d_scores=edges.features(d_scores, heads),
        **scratch,
    )
    launch(kernel, job)


def _new_results(x: Inputs) -> list[Tensor]:
    batch, heads, count = x.scores.shape
    return [x.scores.new_empty(batch, heads, count + spare) for spare in (0, 1)]


KERNEL = Kernel("cpu_within", Inputs, forward, backward, _new_results)


def pick(call: Call, weighted: bool) -> Tensor:
    """`within.weights_from` the scores that `call` gives."""
    form, scores = call.form, call.score.on_edges
    assert isinstance(form, Ranked)
    assert scores is not None
    starts, sensors = candidates(form).edges.by_update(form.updates, scores.device)
    plan = plan_of(form)
    most = plan.slots.size(1)
    inputs = Inputs(
        scores=scores,
        starts=starts,
        sensors=sensors,
        sources=plan.sources,
        picks=picks_of_each(form.amount, torch.arange(most + 1, device=scores.device), most),
        update_mask=form.update_mask,
        sensor_mask=form.sensor_mask,
        leaders=form.global_tokens,
        self_loops=form.self_loops,
        binary=not weighted,
    )
    return KERNEL(inputs, call)
