"""The kernels of edge lists: one loop over the update nodes, whose steps the job switches on.

The nodes of each sample and head are cut into `parts` runs of equally many edges. A task takes
whole runs, and each part has gradients of its own for the sensors, so no two tasks add to one sum.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from graphattn.core.backends.numba.attention import ADDITIVE, DOT, Dropout
from graphattn.core.backends.numba.edge_steps import (
    Heard,
    Ints,
    Rows,
    Sieve,
    add_dots,
    add_leaky,
    add_leaky_backward,
    clear,
    drop,
    fetch,
    fetch_sensors,
    listen,
    listen_to_all,
    mix,
    normalise,
    normalise_backward,
    rescale,
    row,
    spread,
    write,
)
from graphattn.core.backends.numba.job import IntsAt, Scratch, Strided, ints_of, matrix_of, plane
from graphattn.core.backends.numba.simd import WIDTH, Floats, inlined, present, step

_NODES_AHEAD = 4
_NODE_COST = 16
"""A node takes as long as so many edges."""


class Features(NamedTuple):
    """A tensor `(batch, heads, nodes or edges, dim)`. With `dim` 0 there is none."""

    at: Strided
    dim: int


class Job(NamedTuple):
    tasks: int
    batch: int
    heads: int
    parts: int
    updates: int
    starts: IntsAt
    sensors: IntsAt
    sifts: int
    """Whether edges may be dead, or differ in their values."""
    self_loops: int
    edges_ahead: int
    """How early to fetch the sensors' rows; 0 if the cache holds them anyway."""
    score: int
    scale: float
    softmax: int
    dropout: Dropout
    real_updates: Features
    real_sensors: Features
    kept: Features
    values: Features
    q: Features
    """The queries, or the update terms of an additive score; `k` likewise."""
    k: Features
    v: Features
    """Without it, the result is the scores themselves."""
    out: Features
    """The result, or in the backward pass its gradient."""
    d_values: Features
    dq: Features
    dk: Features
    dv: Features
    numbers: Scratch
    """Rows with a number for each edge of one node."""
    heard_sensors: Scratch
    heard_edges: Scratch


class _Run(NamedTuple):
    """Some update nodes of one sample and head, and what is read for them."""

    sample: int
    head: int
    part: int
    first: int
    stop: int
    real_updates: Rows
    real_sensors: Rows
    kept: Rows
    values: Rows
    q: Rows
    k: Rows
    v: Rows
    out: Rows


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    numbers, room = matrix_of(job.numbers, task), _room(job, task)
    scores, alpha, dropped = numbers[0], numbers[1], numbers[2]
    for index in _share(job, task):
        run = _run(job, index)
        for node in range(run.first, run.stop):
            _fetch(job, node, (run.q, run.out), (run.k, run.v))
            heard = _listen(scores, room, job, run, node)
            weights = _weigh(alpha, scores, heard, job, run, node)
            weights = _drop(dropped, weights, heard, job.dropout, run, node)
            if run.v.dim:
                mix(row(run.out, node), weights, heard, run.v)
            else:
                write(run.out, weights, heard)


def backward(jobs: Any, task: int) -> None:
    """Where the result is the scores, their gradient comes as the job's `values`."""
    job = jobs[0]
    numbers, room = matrix_of(job.numbers, task), _room(job, task)
    scores, alpha, dropped, d_weights = numbers[0], numbers[1], numbers[2], numbers[3]
    for index in _share(job, task):
        run = _run(job, index)
        own = run.part * job.batch + run.sample
        d_values = rows_of(job.d_values, run.sample, run.head)
        dq = rows_of(job.dq, run.sample, run.head)
        dk, dv = rows_of(job.dk, own, run.head), rows_of(job.dv, own, run.head)
        for node in range(run.first, run.stop):
            _fetch(job, node, (run.q, run.out, dq), (run.k, run.v, dk, dv))
            heard = _listen(scores, room, job, run, node)
            d_scores = scores
            if run.v.dim:
                d_out = row(run.out, node)
                weights = _weigh(alpha, scores, heard, job, run, node)
                if dv.dim:
                    spread(dv, _drop(dropped, weights, heard, job.dropout, run, node), heard, d_out)
                if not (dq.dim or d_values.dim):
                    continue
                clear(d_weights, heard.length)
                add_dots(d_weights, heard, d_out, run.v, 1.0)
                _drop(d_weights, d_weights, heard, job.dropout, run, node)
                if job.softmax:
                    normalise_backward(d_scores, d_weights, alpha, heard.length)
                else:
                    d_scores = d_weights
            if d_values.dim:
                write(d_values, d_scores, heard)
            if dq.dim:
                _score_backward(row(dq, node), dk, d_scores, heard, job, run, node)


@inlined
def _fetch(job: Any, node: int, of_updates: tuple[Rows, ...], of_sensors: tuple[Rows, ...]) -> None:
    """Ask the cache for rows that the next nodes need. The processor cannot foresee them."""
    for rows in of_updates:
        fetch(rows, node + _NODES_AHEAD)
    if job.edges_ahead:
        first, stop = job.starts[node], job.starts[node + 1]
        end = min(stop + job.edges_ahead, job.starts[job.updates] - WIDTH)
        for edge in range(max(first + job.edges_ahead, stop), end, WIDTH):
            for rows in of_sensors:
                fetch_sensors(rows, job.sensors, edge)


@inlined
def _listen(scores: Floats, room: Heard, job: Any, run: _Run, node: int) -> Heard:
    first, stop = job.starts[node], job.starts[node + 1]
    if not job.sifts:
        return listen_to_all(scores, room, job.sensors, first, stop, run.values.start[0])
    if not row(run.real_updates, node)[0]:
        stop = first
    removed = np.float32(-math.inf if job.softmax else math.nan)
    sieve = Sieve(run.real_sensors, run.kept, -1 if job.self_loops else node, removed)
    return listen(scores, room, job.sensors, first, stop, run.values, sieve)


@inlined
def _weigh(alpha: Floats, scores: Floats, heard: Heard, job: Job, run: _Run, node: int) -> Floats:
    """Score and normalise. The weights are left in `alpha` or, with no softmax, in `scores`."""
    if job.score == DOT:
        add_dots(scores, heard, row(run.q, node), run.k, job.scale)
    elif job.score == ADDITIVE:
        add_leaky(scores, heard, row(run.q, node)[0], run.k)
    if job.softmax:
        normalise(alpha, scores, heard.length)
    return alpha if job.softmax else scores


@inlined
def _score_backward(
    dq: Floats, dk: Rows, d_scores: Floats, heard: Heard, job: Job, run: _Run, node: int
) -> None:
    q = row(run.q, node)
    if job.score == DOT:
        rescale(d_scores, heard.length, job.scale)
        mix(dq, d_scores, heard, run.k)
        spread(dk, d_scores, heard, q)
    else:
        dq[0] = add_leaky_backward(dk, d_scores, heard, q[0], run.k)


@inlined
def _room(job: Job, task: int) -> Heard:
    return Heard(ints_of(job.heard_sensors, task), ints_of(job.heard_edges, task), 0)


@inlined
def _drop(
    out: Floats, numbers: Floats, heard: Heard, dropout: Dropout, run: _Run, node: int
) -> Floats:
    """`numbers` after any dropout."""
    if not present(dropout.update_keys.start):
        return numbers
    key = plane(dropout.update_keys, run.sample, run.head)[node * dropout.update_keys.node]
    drop(out, numbers, heard, key, dropout.sensor_keys.start, dropout.threshold, dropout.gain)
    return out


@inlined
def _share(job: Job, task: int) -> range:
    runs = job.batch * job.heads * job.parts
    return range(runs * task // job.tasks, runs * (task + 1) // job.tasks)


@step
def _run(job: Job, index: int) -> _Run:
    part, item = index % job.parts, index // job.parts
    sample, head = item // job.heads, item % job.heads
    return _Run(
        sample,
        head,
        part,
        _cut(job.starts, job.updates, part, job.parts),
        _cut(job.starts, job.updates, part + 1, job.parts),
        rows_of(job.real_updates, sample, head),
        rows_of(job.real_sensors, sample, head),
        rows_of(job.kept, sample, head),
        rows_of(job.values, sample, head),
        rows_of(job.q, sample, head),
        rows_of(job.k, sample, head),
        rows_of(job.v, sample, head),
        rows_of(job.out, sample, head),
    )


@step
def rows_of(x: Features, sample: int, head: int) -> Rows:
    return Rows(plane(x.at, sample, head), x.at.node, x.dim)


@step
def _cut(starts: Ints, nodes: int, part: int, parts: int) -> int:
    """The first node of a part, by bisection."""
    work = (starts[nodes] + _NODE_COST * nodes) * part // parts
    low, high = 0, nodes
    while low < high:
        middle = (low + high) // 2
        if starts[middle] + _NODE_COST * middle < work:
            low = middle + 1
        else:
            high = middle
    return low
