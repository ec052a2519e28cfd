"""The kernels of Top-k: for each sample and head, select, weigh, and then attend as a tile does.

One block holds the whole graph, as marks (see `topk_weights`). The backward pass rebuilds it from
each update node's threshold.
"""

import math
from typing import Any, NamedTuple

from graphattn.backends.numba import strips
from graphattn.backends.numba.attention import (
    NO_SCORE,
    Cells,
    Operands,
    Room,
    Scratches,
    Side,
    message,
    message_backward,
    of_sensors,
    of_updates,
    room_of,
    score,
    score_backward,
    sensor_rows,
    sum_rows,
    update_rows,
)
from graphattn.backends.numba.blocks import (
    LANES_OF_A_BLOCK,
    Block,
    block_of,
    fill,
    mirrored,
    rest,
)
from graphattn.backends.numba.job import (
    FloatsAt,
    IntsAt,
    Scratch,
    Strided,
    ints_of,
    plane,
    skip,
)
from graphattn.backends.numba.products import Frame, product
from graphattn.backends.numba.selection import confine, find_threshold, mark_picks
from graphattn.backends.numba.simd import (
    WIDTH,
    add_to,
    advance,
    any_lane,
    counting_from,
    inlined,
    load,
    present,
    splat,
    step,
    store,
    total,
    where,
)
from graphattn.backends.numba.topk_weights import (
    ASYMMETRIC,
    Weighing,
    calibrate_backward,
    floor_backward,
    marks_backward,
    weigh,
)


class Ranking(NamedTuple):
    q: Strided
    k: Strided
    dq: Strided
    dk: Strided
    dim: int
    scale: float
    leaders: int
    """How many global tokens come first."""
    self_loops: int
    binary: int
    counts: IntsAt
    """For each sample: its sensors that are not padding, its candidates, and the picks."""
    found: Strided
    """`(batch, heads, 2, lanes)`: each update node's threshold, then its number of picked ties."""
    searching: int
    """Whether `found` has yet to be found."""


class Nodes(NamedTuple):
    """For each sample, every node's number or −1 for padding; the updates fill whole strips."""

    updates: int
    sensors: int
    update_lists: IntsAt
    sensor_lists: IntsAt


class Job(NamedTuple):
    tasks: int
    planes: int
    heads: int
    nodes: Nodes
    ranking: Ranking
    weighing: Weighing
    op: Operands
    """Without `v`, the results are the degrees: `op.out` into each node, and `out_degrees`."""
    out_degrees: Strided
    self_loops: int
    zero: Strided
    dk: Strided
    dv: Strided
    d_tables: FloatsAt
    """Null, or for each task the gradients of the calibration's shift and gain."""
    scratches: Scratches
    marks: Scratch
    d_marks: Scratch
    weights: Scratch
    mirrors: Scratch
    heard: Scratch


class _Graph(NamedTuple):
    """A task's memory for the graph."""

    marks: Block
    d_marks: Block
    weights: Block
    mirrors: Block
    heard: Any


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    op, room, graph = job.op, room_of(job.scratches, task), _graph_of(job, task)
    for item in range(job.planes * task // job.tasks, job.planes * (task + 1) // job.tasks):
        whole = _whole(job.nodes, room.spare, item // job.heads, item % job.heads)
        _select(graph.marks, job.ranking, room, whole, job.zero, op.products.pair)
        for start in range(0, whole.frame.lanes, LANES_OF_A_BLOCK):
            at = _weigh(graph, job, _part(whole, start), start)
            if present(op.v.start):
                _attend(graph.weights, op, room, at)
                message(op, room, at)
            else:
                _sum_degrees(graph.weights, op.out, job.out_degrees, at, start)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    op, room, graph = job.op, room_of(job.scratches, task), _graph_of(job, task)
    to_weights = present(job.d_tables) or present(job.ranking.dq.start)
    for item in range(job.planes * task // job.tasks, job.planes * (task + 1) // job.tasks):
        whole = _whole(job.nodes, room.spare, item // job.heads, item % job.heads)
        _select(graph.marks, job.ranking, room, whole, job.zero, op.products.pair)
        for start in range(0, whole.frame.lanes, LANES_OF_A_BLOCK):
            at = _weigh(graph, job, _part(whole, start), start)
            if present(op.v.start):
                _attend(graph.weights, op, room, at)
                dv = sum_rows(room, job.dv, at)
                message_backward(op, room, at, dv, op.score != NO_SCORE or to_weights)
                score_backward(op, room, at, sum_rows(room, job.dk, at))
            else:
                _sum_degrees_backward(room, op.out, job.out_degrees, at)
            if to_weights:
                _weigh_backward(graph, job, room.d_alpha, at, start, task)
        if present(job.ranking.dq.start):
            for start in range(0, whole.frame.lanes, LANES_OF_A_BLOCK):
                _select_backward(graph, job, room, _part(whole, start), start)


@inlined
def _graph_of(job: Job, task: int) -> _Graph:
    return _Graph(
        block_of(job.marks, task), block_of(job.d_marks, task),
        block_of(job.weights, task), block_of(job.mirrors, task),
        ints_of(job.heard, task),
    )  # fmt: skip


@step
def _whole(n: Nodes, spare: Block, sample: int, head: int) -> Cells:
    lanes = n.updates + -n.updates % WIDTH
    updates = Side(skip(n.update_lists, sample * lanes), lanes, 0)
    sensors = Side(skip(n.sensor_lists, sample * n.sensors), n.sensors, 0)
    return Cells(sample, head, updates, sensors, Frame(n.updates, n.sensors, spare))


@step
def _part(at: Cells, start: int) -> Cells:
    """The block of the update nodes from `start` on."""
    f, listed = at.frame, min(at.updates.listed - start, LANES_OF_A_BLOCK)
    updates = Side(skip(at.updates.nodes, start), listed, 0)
    frame = Frame(min(f.lanes - start, LANES_OF_A_BLOCK), f.sensors, f.spare)
    return Cells(at.sample, at.head, updates, at.sensors, frame)


@step
def _select(marks: Block, r: Ranking, room: Room, whole: Cells, zero: Strided, pair: int) -> None:
    """Fill `marks`. The scores have the same bits in both passes."""
    sensors, counts = whole.frame.sensors, skip(r.counts, 3 * whole.sample)
    offsets, k = of_sensors(room.offsets, zero, whole, room.never), sensor_rows(room, r.k, whole)
    thresholds = plane(r.found, whole.sample, whole.head)
    tie_counts = advance(thresholds, r.found.node)
    for start in range(0, whole.frame.lanes, LANES_OF_A_BLOCK):
        at = _part(whole, start)
        product(
            pair,
            at.frame,
            rest(marks, start),
            update_rows(room, r.q, at, room.zeros),
            k,
            r.dim,
            1.0,
        )
        for lane in range(start, start + at.frame.lanes, WIDTH):
            strip = marks[lane]
            low, high = confine(strip, sensors, offsets)
            if r.searching:
                others = advance(strip, r.leaders * WIDTH), sensors - r.leaders
                threshold, ties = find_threshold(*others, counts[1], counts[2], low, high)
                store(
                    thresholds, lane, where(counting_from(lane) < r.leaders, -math.inf, threshold)
                )
                store(tie_counts, lane, ties)
            threshold, ties = load(thresholds, lane), load(tie_counts, lane)
            sums = mark_picks(strip, sensors, r.leaders, threshold, ties, high, r.scale, r.binary)
            if not r.binary:
                strips.rescale(strip, sensors, where(sums == 0, 0, counts[0] / sums))
            fill(advance(strip, sensors * WIDTH), -sensors % WIDTH, 0.0)
            for node in range(lane, lane + WIDTH):
                line = marks[node]
                if whole.updates.nodes[node] < 0:
                    for sensor in range(sensors):
                        line[sensor * WIDTH] = 0
                elif r.self_loops:
                    line[node * WIDTH] = abs(line[node * WIDTH])


@inlined
def _select_backward(graph: _Graph, job: Job, room: Room, at: Cells, start: int) -> None:
    op, r, w, f = job.op, job.ranking, job.weighing, at.frame
    mirrors, d_mirrors = graph.mirrors[0], graph.weights[0]
    for lane in range(start, start + f.lanes, WIDTH):
        if w.symmetry != ASYMMETRIC:
            mirrored(mirrors, graph.marks, lane, w.sensors)
            mirrored(d_mirrors, graph.d_marks, lane, w.sensors)
        d_scores, allowed = room.d_alpha[lane - start], r.counts[3 * at.sample]
        marks_backward(
            d_scores, graph.d_marks[lane], d_mirrors, graph.marks[lane], mirrors, w, lane, allowed
        )
    q, dk = update_rows(room, r.q, at, room.zeros), sum_rows(room, r.dk, at)
    product(op.products.scatter, f, room.d_alpha, q, dk, r.dim, r.scale)
    dq, k = update_rows(room, r.dq, at, room.bin), sensor_rows(room, r.k, at)
    product(op.products.mix, f, room.d_alpha, dq, k, r.dim, r.scale)


@inlined
def _weigh(graph: _Graph, job: Job, at: Cells, start: int) -> Cells:
    """Fill `graph.weights`, and return the block's cells less the sensors that it does not hear."""
    w, lanes = job.weighing, at.frame.lanes
    for lane in range(0, lanes, WIDTH):
        if w.symmetry != ASYMMETRIC:
            mirrored(graph.mirrors[lane], graph.marks, start + lane, w.sensors)
        weigh(graph.weights[lane], graph.marks[start + lane], graph.mirrors[lane], w, start + lane)
    if job.self_loops and job.ranking.self_loops:
        return at
    for lane in range(0 if job.self_loops else lanes):
        graph.weights[lane][(start + lane) * WIDTH] = 0
    _list_heard(graph.heard, graph.weights, at)
    return Cells(at.sample, at.head, at.updates, Side(graph.heard, w.sensors, 0), at.frame)


@step
def _list_heard(heard: Any, weights: Block, at: Cells) -> None:
    """A NaN in an unheard sensor would survive its weight of 0."""
    for sensor in range(at.frame.sensors):
        sums = splat(0)
        for lane in range(0, at.frame.lanes, WIDTH):
            sums += load(weights[lane], sensor * WIDTH)
        heard[sensor] = at.sensors.nodes[sensor] if any_lane(where(sums == 0, 0, 1) > 0) else -1


@inlined
def _weigh_backward(
    graph: _Graph, job: Job, gradient: Block, at: Cells, start: int, task: int
) -> None:
    """From the gradient of the logits, or of a plain sum's weights, fill `graph.d_marks`."""
    w = job.weighing
    entries = w.sensors * (job.nodes.updates + -job.nodes.updates % WIDTH)
    d_shift = advance(job.d_tables, 2 * task * entries)
    for lane in range(0, at.frame.lanes, WIDTH):
        d_marks, marks = graph.d_marks[start + lane], graph.marks[start + lane]
        floor_backward(d_marks, gradient[lane], graph.weights[lane], w.sensors, job.op.softmax)
        if present(w.shift):
            d_gain = advance(d_shift, entries)
            calibrate_backward(
                d_marks, d_shift, d_gain, marks, graph.mirrors[lane], w, start + lane
            )


@inlined
def _attend(weights: Block, op: Operands, room: Room, at: Cells) -> None:
    """Fill `room.alpha` with the weights of the sum."""
    if op.softmax:
        score(op, room, at)
    for lane in range(0, at.frame.lanes, WIDTH):
        if op.softmax:
            strips.weighted_softmax(room.alpha[lane], at.frame.sensors, weights[lane])
        else:
            for place in range(0, at.frame.sensors * WIDTH, WIDTH):
                store(room.alpha[lane], place, load(weights[lane], place))


@step
def _sum_degrees(weights: Block, into: Strided, out_of: Strided, at: Cells, start: int) -> None:
    """Both are contiguous, `into` with whole vectors, and start as zeros."""
    own, theirs = plane(into, at.sample, at.head), plane(out_of, at.sample, at.head)
    for sensor in range(at.frame.sensors):
        sums = splat(0)
        for lane in range(0, at.frame.lanes, WIDTH):
            weight = load(weights[lane], sensor * WIDTH)
            add_to(own, start + lane, weight)
            sums += weight
        theirs[sensor] += total(sums)


@step
def _sum_degrees_backward(room: Room, d_into: Strided, d_out_of: Strided, at: Cells) -> None:
    own = of_updates(room.update_values, d_into, at)
    theirs = of_sensors(room.sensor_values, d_out_of, at, room.zeros)
    for lane in range(0, at.frame.lanes, WIDTH):
        for place in range(0, at.frame.sensors * WIDTH, WIDTH):
            store(room.d_alpha[lane], place, load(own, lane) + load(theirs, place))
