"""From Top-k's marks to its edges' weights and degrees, and from the weights' gradient back.

Nothing here depends on a dtype or a head size, so each kernel compiles once.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.core.backends.triton.launch import kernel, step
from graphattn.core.backends.triton.topk_steps import (
    COUNT,
    NOTES,
    OWN,
    SIDE,
    Layout,
    Plane,
    Switch,
    block_of,
    is_on,
    load_pairs,
    of_nodes,
    own_share,
    plane_of,
    steps_over,
    store_pairs,
)
from graphattn.core.forms.ranked import MIN_WEIGHT

_MIN_WEIGHT = tl.constexpr(MIN_WEIGHT)


class Weighing(NamedTuple):
    """What the edges' weights are made from. The tables are padded as a scratch matrix is."""

    marks: Tensor
    mirrored: Switch
    calibrated: Switch
    shift: Tensor
    gain: Tensor


@step
def _marks(
    graph: Weighing, plane: Plane, update: tl.tensor, sensor: tl.tensor
) -> "tuple[tl.tensor, ...]":
    """`Aᵢⱼ` and `Aⱼᵢ`, as integers."""
    matrix = graph.marks + plane.in_scratch
    own = load_pairs(matrix, plane, update, sensor, True, -1)
    return own, load_pairs(matrix, plane, sensor, update, is_on(graph.mirrored), -1)


@step
def _tables(
    graph: Weighing, plane: Plane, update: tl.tensor, sensor: tl.tensor
) -> "tuple[tl.tensor, ...]":
    shift = load_pairs(graph.shift, plane, update, sensor, is_on(graph.calibrated), 0.0)
    return shift, load_pairs(graph.gain, plane, update, sensor, is_on(graph.calibrated), 1.0)


@step
def weights_of(graph: Weighing, plane: Plane, update: tl.tensor, sensor: tl.tensor) -> tl.tensor:
    """Eq. 8, `w = (A + A_I) ⊙ A_w`, with a floor; 0 where there is no edge."""
    own, mirror = _marks(graph, plane, update, sensor)
    shift, gain = _tables(graph, plane, update, sensor)
    larger = tl.maximum(own, mirror)
    weights = (larger.to(tl.float32, bitcast=True) + shift) * gain
    floored = tl.maximum(weights, _MIN_WEIGHT, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(larger >= 0, floored, 0.0)


@kernel()
def degrees(layout: Layout, graph: Weighing, into: tl.tensor, out_of: tl.tensor) -> None:
    """`out_of` is `(planes, programs of a plane, sensors)`."""
    plane = plane_of(layout, tl.program_id(1))
    rows = block_of(plane, plane.updates, tl.program_id(0), OWN)
    part = plane.number * tl.num_programs(0) + tl.program_id(0)
    total = tl.full((OWN,), 0.0, tl.float32)
    for index in range(steps_over(plane.sensors, SIDE)):
        columns = block_of(plane, plane.sensors, index, SIDE)
        weights = weights_of(graph, plane, rows.numbers[:, None], columns.numbers[None, :])
        total += tl.sum(weights, 1)
        tl.store(of_nodes(out_of, part, plane.sensors, columns), tl.sum(weights, 0), columns.inside)
    tl.store(of_nodes(into, plane.number, plane.updates, rows), total, rows.inside)


@kernel("planes")
def weights_backward(
    layout: Layout,
    graph: Weighing,
    notes: tl.tensor,
    d_pairs: tl.tensor,
    parts: tl.tensor,
    d_tables: tl.tensor,
    planes: tl.tensor,
) -> None:
    """Turns the scratch `d_pairs` from the gradient of the edges' weights into that of their marks.

    The grid is `(blocks of sensors, blocks of update nodes, groups of planes)`, and a program walks
    its group. It adds to `d_tables`, which is `(groups, 2, …)`. The `parts` are `(planes, blocks of
    sensors, update nodes)`, with twice the blocks if mirrored. They add up to each node's mean
    gradient of its own marks.
    """
    column, row, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, blocks = plane_of(layout, group), tl.num_programs(0)
    rows = block_of(first, first.updates, row, SIDE)
    columns = block_of(first, first.sensors, column, SIDE)
    update, sensor = rows.numbers[:, None], columns.numbers[None, :]
    shift, gain = _tables(graph, first, update, sensor)
    size = first.updates.padded.to(tl.int64) * first.sensors.padded
    d_shifts, d_gains = d_tables + 2 * group * size, d_tables + (2 * group + 1) * size
    d_shift = load_pairs(d_shifts, first, update, sensor, is_on(graph.calibrated), 0.0)
    d_gain = load_pairs(d_gains, first, update, sensor, is_on(graph.calibrated), 0.0)
    for turn in range(tl.cdiv(planes - group, tl.num_programs(2))):
        local = group + turn * tl.num_programs(2)
        plane = plane_of(layout, local)
        own, mirror = _marks(graph, plane, update, sensor)
        d_weights = load_pairs(d_pairs + plane.in_scratch, plane, update, sensor, True, 0.0)
        larger = tl.maximum(own, mirror)
        marks = tl.where(larger >= 0, larger.to(tl.float32, bitcast=True), 0.0)
        d_weights = tl.where((larger < 0) | ((marks + shift) * gain < _MIN_WEIGHT), 0.0, d_weights)
        d_marks = d_weights * gain
        d_shift, d_gain = d_shift + d_marks, d_gain + d_weights * (marks + shift)
        store_pairs(d_pairs + plane.in_scratch, plane, update, sensor, d_marks, True)

        count = tl.load(notes + (plane.number * NOTES + COUNT) * plane.updates.count)
        weighted = d_marks * marks * (1.0 / count)
        as_own = weighted * own_share(own, mirror)
        start = local * tl.where(is_on(graph.mirrored), 2 * blocks, blocks)
        tl.store(
            of_nodes(parts, start + column, plane.updates, rows), tl.sum(as_own, 1), rows.inside
        )
        places = of_nodes(parts, start + blocks + row, plane.updates, columns)
        tl.store(places, tl.sum(weighted - as_own, 0), columns.inside & is_on(graph.mirrored))
    store_pairs(d_shifts, first, update, sensor, d_shift, is_on(graph.calibrated))
    store_pairs(d_gains, first, update, sensor, d_gain, is_on(graph.calibrated))
