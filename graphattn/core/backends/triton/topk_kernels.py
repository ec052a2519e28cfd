"""The sums over a Top-k graph, given the marks that `selection_kernels` made.

`plan.score` is `"dot"`, `"additive"` or `"own"`. No two programs add to one place:
each leaves its part of a shared sum in a row of its own, so results repeat bit for bit.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.core.backends.triton.launch import End, Features, kernel, step
from graphattn.core.backends.triton.steps import (
    NOTHING,
    SLOPE,
    base_of,
    exp,
    gather,
    inverse_of,
    mean_d_alpha,
    mix,
    store,
)
from graphattn.core.backends.triton.topk_steps import (
    EDGE_FACTOR,
    EDGE_PEAK,
    OWN,
    Layout,
    Nodes,
    Plane,
    Run,
    Switch,
    block_of,
    is_on,
    note,
    of_nodes,
    plane_of,
    products,
    steps_over,
    store_pairs,
    with_padding,
)
from graphattn.core.backends.triton.weight_kernels import Weighing, weights_of


class Scoring(NamedTuple):
    """The parts of a score. Those of the nodes are contiguous `(batch, heads, nodes)`."""

    q: Features
    k: Features
    scale: float
    update_terms: Tensor
    sensor_terms: Tensor
    drops: Switch
    update_keys: Tensor
    sensor_keys: Tensor
    """`(sensors,)`."""
    boost: float
    """`1 / (1 − rate)`."""
    end: End = None


class Gradients(NamedTuple):
    """What `backward` hands on, but for the values' gradient."""

    of_pairs: Switch
    d_pairs: Tensor
    """Scratch: the gradient of each edge's weight. `dot` has weights of 1, so also its score's."""
    d_update_terms: Tensor
    """`(planes, programs of a plane, update nodes)`."""
    d_sensor_terms: Tensor


@step
def _term(terms: tl.tensor, plane: Plane, side: Nodes, block: Run) -> tl.tensor:
    return tl.load(of_nodes(terms, plane.number, side, block), block.inside, other=0.0)


@step
def _keys(by: Scoring, plane: Plane, updates: Run, sensors: Run) -> "tuple[tl.tensor, ...]":
    """Those of `call.Dropout`."""
    places = of_nodes(by.update_keys, plane.number, plane.updates, updates)
    update_keys = tl.load(places, updates.inside & is_on(by.drops), other=0)
    return update_keys, tl.load(
        by.sensor_keys + sensors.numbers, sensors.inside & is_on(by.drops), other=0
    )


@kernel("threshold")
def forward(
    v: Features,
    layout: Layout,
    graph: Weighing,
    by: Scoring,
    out: Features,
    notes: tl.tensor,
    threshold: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program's own nodes are update nodes.

    The weights stay outside the exponential, which saves a logarithm. Their floor makes that safe.
    """
    plane = plane_of(layout, tl.program_id(1))
    rows, chunk = block_of(plane, plane.updates, tl.program_id(0), OWN), tl.program_id(2)
    peak, total = tl.full((OWN,), NOTHING, tl.float32), tl.full((OWN,), 0.0, tl.float32)
    mixed = tl.full((OWN, plan.chunk), 0.0, tl.float32)
    if plan.score == "dot":
        queries = gather(by.q, rows, 0, plan)
    elif plan.score == "additive":
        update_terms = _term(by.update_terms, plane, plane.updates, rows)
    for index in range(steps_over(plane.sensors, plan.walk)):
        columns = block_of(plane, plane.sensors, index, plan.walk)
        raised = weights_of(graph, plane, rows.numbers[:, None], columns.numbers[None, :])
        if plan.score != "own":
            if plan.score == "dot":
                logits = products(queries, by.q, rows, by.k, columns, plan.key_chunks, plan)
                logits *= by.scale
            else:
                sensor_terms = _term(by.sensor_terms, plane, plane.sensors, columns)
                sums = update_terms[:, None] + sensor_terms[None, :]
                logits = tl.maximum(sums, sums * SLOPE)
            logits = tl.where(raised == 0, NOTHING, logits)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            base = base_of(new_peak)
            raised, fade = raised * exp(logits - base[:, None]), exp(peak - base)
            peak, total = new_peak, total * fade + tl.sum(raised, 1)
            update_keys, sensor_keys = _keys(by, plane, rows, columns)
            raised = tl.where(update_keys[:, None] * sensor_keys[None, :] >= threshold, raised, 0.0)
            mixed *= fade[:, None]
        mixed += mix(raised, v, columns, chunk, plan)
    if plan.score != "own":
        factor, noted = inverse_of(total), rows.inside & (chunk == 0)
        tl.store(note(notes, EDGE_PEAK, plane, rows), tl.where(total == 0, 0.0, peak), noted)
        tl.store(note(notes, EDGE_FACTOR, plane, rows), factor, noted)
        mixed *= (factor * by.boost)[:, None]
    store(out, with_padding(rows), chunk, mixed, plan)


@kernel()
def softmax_backward(
    layout: Layout, out: Features, d_out: Features, means: tl.tensor, plan: tl.constexpr
) -> None:
    plane = plane_of(layout, tl.program_id(1))
    rows = block_of(plane, plane.updates, tl.program_id(0), OWN)
    sums = mean_d_alpha(d_out, out, rows, plan.value_chunks, plan)
    tl.store(of_nodes(means, plane.number, plane.updates, rows), sums, rows.inside)


@step
def _recalled(logits: tl.tensor, notes: tl.tensor, plane: Plane, updates: Run) -> tl.tensor:
    """`α / w` on a `(sensor, update)` block. A NaN arrives by way of the factor."""
    peak = tl.load(note(notes, EDGE_PEAK, plane, updates), updates.inside, other=0.0)
    factor = tl.load(note(notes, EDGE_FACTOR, plane, updates), updates.inside, other=0.0)
    return exp(tl.minimum(logits - peak[None, :], 0.0)) * factor[None, :]


@kernel("threshold")
def backward(
    v: Features,
    layout: Layout,
    graph: Weighing,
    by: Scoring,
    d_out: Features,
    dv: Features,
    to: Gradients,
    notes: tl.tensor,
    means: tl.tensor,
    threshold: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program's own nodes are sensors, so its blocks are `(sensor, update)`.

    Only the programs of the first chunk write to `to`.
    """
    plane = plane_of(layout, tl.program_id(1))
    program, chunk = tl.program_id(0), tl.program_id(2)
    sensors, leads = block_of(plane, plane.sensors, program, OWN), chunk == 0
    d_values = tl.full((OWN, plan.chunk), 0.0, tl.float32)
    d_sensor_terms = tl.full((OWN,), 0.0, tl.float32)
    values = gather(v, sensors, 0, plan)
    if plan.score == "dot":
        keys = gather(by.k, sensors, 0, plan)
    elif plan.score == "additive":
        sensor_terms = _term(by.sensor_terms, plane, plane.sensors, sensors)
    for index in range(steps_over(plane.updates, plan.walk)):
        updates = block_of(plane, plane.updates, index, plan.walk)
        update, sensor = updates.numbers[None, :], sensors.numbers[:, None]
        weights = weights_of(graph, plane, update, sensor)
        d_alpha = products(values, v, sensors, d_out, updates, plan.value_chunks, plan)
        if plan.score == "own":
            alpha, d_weights = weights, d_alpha
        else:
            if plan.score == "dot":
                logits = products(keys, by.k, sensors, by.q, updates, plan.key_chunks, plan)
                logits *= by.scale
            else:
                update_terms = _term(by.update_terms, plane, plane.updates, updates)
                sums = update_terms[None, :] + sensor_terms[:, None]
                logits = tl.maximum(sums, sums * SLOPE)
            per_weight = tl.where(weights == 0, 0.0, _recalled(logits, notes, plane, updates))
            update_keys, sensor_keys = _keys(by, plane, updates, sensors)
            boost = tl.where(
                update_keys[None, :] * sensor_keys[:, None] >= threshold, by.boost, 0.0
            )
            mean = _term(means, plane, plane.updates, updates)
            alpha = weights * per_weight * boost
            d_weights = per_weight * (d_alpha * boost - mean[None, :])
        d_values += mix(alpha, d_out, updates, chunk, plan)
        d_pairs = to.d_pairs + plane.in_scratch
        store_pairs(d_pairs, plane, update, sensor, d_weights, leads & is_on(to.of_pairs))
        if plan.score == "additive":
            d_sums = d_weights * weights * tl.where(sums > 0, 1.0, SLOPE)
            d_sensor_terms += tl.sum(d_sums, 1)
            part = plane.number * tl.num_programs(0) + program
            places = of_nodes(to.d_update_terms, part, plane.updates, updates)
            tl.store(places, tl.sum(d_sums, 0), updates.inside & leads)
    store(dv, with_padding(sensors), chunk, d_values, plan)
    if plan.score == "additive":
        own_places = of_nodes(to.d_sensor_terms, plane.number, plane.sensors, sensors)
        tl.store(own_places, d_sensor_terms, sensors.inside & leads)
