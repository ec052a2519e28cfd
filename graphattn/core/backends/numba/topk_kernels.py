"""The kernels of Top-k: for each sample and head, select, weigh, and then attend as a tile does.

One block holds the whole graph, as marks (see `topk_weights`). The backward pass rebuilds it from
each update node's `Cut`.
"""

import math
from typing import Any, NamedTuple

from graphattn.core.backends.numba import strips
from graphattn.core.backends.numba.attention import (
    NO_SCORE,
    Cells,
    Operands,
    Room,
    Scratches,
    Side,
    message,
    of_sensors,
    of_updates,
    result_rows,
    room_of,
    score,
    score_backward,
    sensor_rows,
    sum_rows,
    update_rows,
    values_backward,
    weights_backward,
)
from graphattn.core.backends.numba.blocks import (
    LANES_OF_A_BLOCK,
    Block,
    Strip,
    block_of,
    fill,
    mirrored,
    rest,
)
from graphattn.core.backends.numba.job import (
    FloatsAt,
    IntsAt,
    Scratch,
    Strided,
    ints_of,
    plane,
    skip,
)
from graphattn.core.backends.numba.products import Frame, product
from graphattn.core.backends.numba.selection import Cut, confine, find_threshold, mark_picks
from graphattn.core.backends.numba.simd import (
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
from graphattn.core.backends.numba.topk_weights import (
    ASYMMETRIC,
    Weighing,
    marks_backward,
    weigh,
    weigh_backward,
)

_LEAD = 48
"""How many sensors ahead their rows are prefetched."""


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
    """`(batch, heads, 4, lanes)`: each update node's `Cut`."""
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
                message(op, room, at, result_rows(room, op.out, at))
            else:
                _sum_degrees(graph.weights, op.out, job.out_degrees, at, start)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    op, room, graph = job.op, room_of(job.scratches, task), _graph_of(job, task)
    to_weights = present(job.d_tables) or present(job.ranking.dq.start)
    for item in range(job.planes * task // job.tasks, job.planes * (task + 1) // job.tasks):
        whole = _whole(job.nodes, room.spare, item // job.heads, item % job.heads)
        _select(graph.marks, job.ranking, room, whole, job.zero, op.products.pair)
        _clear(job.dk, whole, op.key_dim)
        _clear(job.dv, whole, op.value_dim)
        for start in range(0, whole.frame.lanes, LANES_OF_A_BLOCK):
            at = _weigh(graph, job, _part(whole, start), start)
            if present(op.v.start):
                _attend(graph.weights, op, room, at)
                if op.score != NO_SCORE or to_weights:
                    weights_backward(op, room, at)
                for lane in range(0, at.frame.lanes if op.softmax else 0, WIDTH):
                    alpha, d_alpha = room.alpha[lane], room.d_alpha[lane]
                    mean = strips.weighted_mean(d_alpha, at.frame.sensors, alpha)
                    strips.softmax_backward(d_alpha, at.frame.sensors, alpha, mean)
                values_backward(op, room, at, sum_rows(room, job.dv, at))
                dq = result_rows(room, op.dq, at)
                score_backward(op, room, at, dq, sum_rows(room, job.dk, at))
            else:
                _sum_degrees_backward(room, op.out, job.out_degrees, at)
            if to_weights:
                _weigh_backward(graph, job, room.d_alpha, at, start, task)
        if present(job.ranking.dq.start):
            _clear(job.ranking.dk, whole, job.ranking.dim)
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
    """The block of the update nodes from `start` on. Only the first has to fetch the sensors."""
    f, listed = at.frame, min(at.updates.listed - start, LANES_OF_A_BLOCK)
    updates = Side(skip(at.updates.nodes, start), listed, LANES_OF_A_BLOCK)
    sensors = Side(at.sensors.nodes, f.sensors, 0 if start else _LEAD)
    frame = Frame(min(f.lanes - start, LANES_OF_A_BLOCK), f.sensors, f.spare)
    return Cells(at.sample, at.head, updates, sensors, frame)


@step
def _clear(sums: Strided, at: Cells, dim: int) -> None:
    first = plane(sums, at.sample, at.head)
    for node in range(at.frame.sensors if present(sums.start) else 0):
        for column in range(dim):
            first[node * sums.node + column] = 0


@step
def _select(marks: Block, r: Ranking, room: Room, whole: Cells, zero: Strided, pair: int) -> None:
    """Fill `marks`. The scores have the same bits in both passes."""
    offsets = of_sensors(room.offsets, zero, whole, room.never)
    for start in range(0, whole.frame.lanes, LANES_OF_A_BLOCK):
        at = _part(whole, start)
        q, k = update_rows(room, r.q, at), sensor_rows(room, r.k, at)
        product(pair, at.frame, rest(marks, start), q, k, r.dim, 1.0)
        for lane in range(start, start + at.frame.lanes, WIDTH):
            _mark(marks[lane], lane, r, whole, offsets)


@inlined
def _mark(strip: Strip, lane: int, r: Ranking, whole: Cells, offsets: Strip) -> None:
    """Turn the scores of the strip at `lane` into marks."""
    sensors, counts = whole.frame.sensors, skip(r.counts, 3 * whole.sample)
    found = advance(plane(r.found, whole.sample, whole.head), lane)
    threshold, ties, peak, factor = 0, r.found.node, 2 * r.found.node, 3 * r.found.node
    if r.searching:
        low, high = confine(strip, sensors, offsets)
        others, among = advance(strip, r.leaders * WIDTH), sensors - r.leaders
        level, tied = find_threshold(others, among, counts[1], counts[2], low, high)
        store(found, threshold, where(counting_from(lane) < r.leaders, -math.inf, level))
        store(found, ties, tied)
        store(found, peak, high)
        store(found, factor, splat(1))
    cut = Cut(load(found, threshold), load(found, ties), load(found, peak), load(found, factor))
    sums = mark_picks(strip, offsets, sensors, r.leaders, cut, r.scale, r.binary)
    if r.searching and not r.binary:
        store(found, factor, where(sums == 0, 0, counts[0] / sums))
        strips.rescale(strip, sensors, load(found, factor))
    fill(advance(strip, sensors * WIDTH), -sensors % WIDTH, 0.0)
    for own in range(WIDTH):
        if whole.updates.nodes[lane + own] < 0:
            for sensor in range(sensors):
                strip[sensor * WIDTH + own] = 0
        elif r.self_loops:
            strip[(lane + own) * WIDTH + own] = abs(strip[(lane + own) * WIDTH + own])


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
    q, dk = update_rows(room, r.q, at), sum_rows(room, r.dk, at)
    product(op.products.scatter, f, room.d_alpha, q, dk, r.dim, r.scale)
    dq, k = result_rows(room, r.dq, at), sensor_rows(room, r.k, at)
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
        own = start + lane
        weigh_backward(
            graph.d_marks[own], d_shift, advance(d_shift, entries), gradient[lane], job.op.softmax,
            graph.weights[lane], graph.marks[own], graph.mirrors[lane], w, own,
        )  # fmt: skip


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
