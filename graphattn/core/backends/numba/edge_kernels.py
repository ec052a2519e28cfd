"""The kernels of edge lists: one loop over the update nodes, whose steps the job switches on.

The nodes of each sample and group of heads are cut into `parts` runs of equally many edges. A task
takes whole runs, and each part has gradients of its own for the sensors, so no two tasks add to one
sum.
"""

from typing import Any, NamedTuple

from graphattn.core.backends.numba import edge_steps as steps
from graphattn.core.backends.numba.edge_features import (
    Room,
    Source,
    add_leaky_products,
    add_leaky_products_backward,
    add_products,
    mix_features,
    mix_source,
    on_edges,
    spread_source,
)
from graphattn.core.backends.numba.edge_steps import (
    Features,
    Heard,
    Sieve,
    at,
    rows_from,
    rows_of,
)
from graphattn.core.backends.numba.gathered import Rows, add_dots, scatter, spread
from graphattn.core.backends.numba.job import IntsAt, Scratch, matrix_of
from graphattn.core.backends.numba.simd import LINE, Floats, inlined, prefetch, step

NO_SCORE, DOT, TERMS, LEAKY = range(4)
"""`TERMS` is `LEAKY` for queries and keys of one number."""


class Job(NamedTuple):
    tasks: int
    batch: int
    groups: int
    heads: int
    """How many go together, as one group."""
    parts: int
    updates: int
    starts: IntsAt
    sensors: IntsAt
    self_loops: int
    edges_ahead: int
    """How early to fetch the sensors' rows; 0 if the cache holds them anyway."""
    score: int
    scale: float
    slope: float
    softmax: int
    threshold: int
    gain: float
    feature_count: int
    lists: Scratch
    numbers: Scratch
    """The rows of `_Numbers`."""
    rows: Scratch
    """Those of a `Room`."""
    update_keys: Features
    sensor_keys: Features
    real_updates: Features
    real_sensors: Features
    kept: Features
    values: Features
    q: Features
    k: Features
    v: Features
    """Without it, the result is the scores themselves."""
    vector: Features
    """GATv2's; for `TERMS`, what multiplies an edge's features."""
    features: Features
    to_keys: Features
    to_values: Features
    key_columns: Features
    value_columns: Features
    out: Features
    """The result, or in the backward pass its gradient."""
    d_values: Features
    d_q: Features
    d_k: Features
    d_v: Features
    d_vector: Features
    d_features: Features
    d_to_keys: Features
    d_to_values: Features


class _Numbers(NamedTuple):
    """Each has a number for each edge of one node and each head."""

    scores: Floats
    sums: Floats
    alpha: Floats
    gains: Floats
    dropped: Floats
    d_weights: Floats


NUMBER_ROWS = len(_Numbers._fields)


class _Run(NamedTuple):
    """Some update nodes of one sample and group of heads, and what is read for them."""

    sample: int
    head: int
    part: int
    first: int
    stop: int
    sieve: Sieve
    update_keys: Rows
    sensor_keys: Rows
    values: Rows
    q: Rows
    keys: Source
    v: Source
    vector: Rows
    out: Rows


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    numbers, room = _scratch(job, task)
    for index in _share(job, task):
        run = _run(job, index)
        for node in range(run.first, run.stop):
            _fetch(job, node, (run.keys.rows, run.v.rows))
            heard = steps.listen(room.lists, job.starts, job.sensors, node, run.sieve)
            weights = _weigh(numbers, heard, job, run, node, room)
            if job.v.dim:
                mix_source(at(run.out, node), weights, run.v, heard, room)
            else:
                steps.write(run.out, weights, heard)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    numbers, room = _scratch(job, task)
    weights, d_scores = numbers.scores, numbers.d_weights
    for index in _share(job, task):
        run = _run(job, index)
        sample, head, own = run.sample, run.head, run.part * job.batch + run.sample
        d_values, d_q = rows_of(job.d_values, sample, head), rows_of(job.d_q, sample, head)
        d_vector, d_features = (
            rows_of(job.d_vector, own, head),
            rows_of(job.d_features, sample, head),
        )
        d_keys = _source(job.d_k, job.d_to_keys, job.d_to_keys, d_features, own, head)
        d_v = _source(job.d_v, job.d_to_values, job.d_to_values, d_features, own, head)
        for node in range(run.first, run.stop):
            _fetch(job, node, (run.keys.rows, run.v.rows, d_keys.rows, d_v.rows))
            heard = steps.listen(room.lists, job.starts, job.sensors, node, run.sieve)
            if job.v.dim or job.score != DOT:
                weights = _weigh(numbers, heard, job, run, node, room)
            if job.v.dim:
                spread_source(d_v, weights, at(run.out, node), run.v, heard, room)
                if d_q.dim or d_values.dim:
                    _weigh_backward(numbers, heard, job, run, node, room)
            else:
                steps.read(d_scores, run.out, heard)
            if d_values.dim:
                steps.write(d_values, d_scores, heard)
            if not d_q.dim:
                continue
            q, d_own = at(run.q, node), at(d_q, node)
            if job.score == DOT:
                steps.rescale(d_scores, heard.numbers, job.scale)
                mix_source(d_own, d_scores, run.keys, heard, room)
                spread_source(d_keys, d_scores, q, run.keys, heard, room)
            elif job.score == LEAKY:
                add_leaky_products_backward(
                    d_vector,
                    d_own,
                    d_keys,
                    d_scores,
                    job.slope,
                    run.vector,
                    q,
                    run.keys,
                    heard,
                    room,
                )
            else:
                steps.add_leaky_backward(d_own, d_scores, numbers.sums, job.slope, heard)
                scatter(d_keys.rows, d_scores, heard.sensors)
                if d_vector.dim:
                    mix_features(d_vector, d_vector, d_scores, run.keys.features, heard)
                if run.vector.dim and d_features.dim:
                    d_terms = on_edges(d_scores, heard)
                    spread(at(d_features, heard.first), d_terms, run.vector, heard.edges)


@inlined
def _weigh(numbers: _Numbers, heard: Heard, job: Job, run: _Run, node: int, room: Room) -> Floats:
    """Score, normalise and drop. It returns the row that holds the outcome."""
    weights, q = numbers.scores, at(run.q, node)
    if run.values.dim:
        steps.read(weights, run.values, heard)
    else:
        steps.fill(weights, heard.numbers, 1.0 if job.score == NO_SCORE else 0.0)
    if job.score == DOT:
        add_products(weights, job.scale, q, run.keys, heard, room)
    elif job.score == LEAKY:
        add_leaky_products(weights, job.slope, run.vector, q, run.keys, heard, room)
    elif job.score == TERMS:
        steps.sum_terms(numbers.sums, q, run.keys.rows, heard)
        if run.vector.dim:
            add_dots(numbers.sums, 1.0, run.vector, at(run.keys.features, heard.first), heard.edges)
        steps.add_leaky(weights, numbers.sums, job.slope, heard.numbers)
    if job.softmax:
        steps.normalise(numbers.alpha, weights, heard.numbers, job.heads)
        weights = numbers.alpha
    if run.update_keys.dim:
        own_keys = at(run.update_keys, node)
        steps.draw(numbers.gains, own_keys, run.sensor_keys, job.threshold, job.gain, heard)
        steps.multiply(numbers.dropped, weights, numbers.gains, heard.numbers)
        weights = numbers.dropped
    return weights


@inlined
def _weigh_backward(
    numbers: _Numbers, heard: Heard, job: Job, run: _Run, node: int, room: Room
) -> None:
    """Leave the gradient of the scores in `d_weights`."""
    steps.fill(numbers.d_weights, heard.numbers, 0.0)
    add_products(numbers.d_weights, 1.0, at(run.out, node), run.v, heard, room)
    if run.update_keys.dim:
        steps.multiply(numbers.d_weights, numbers.d_weights, numbers.gains, heard.numbers)
    if job.softmax:
        steps.normalise_backward(numbers.d_weights, numbers.alpha, heard.numbers, job.heads)


@inlined
def _fetch(job: Any, node: int, tensors: tuple[Rows, ...]) -> None:
    """Ask the cache for rows that the next nodes need. The processor cannot foresee them."""
    if job.edges_ahead:
        stop = min(job.starts[node + 1] + job.edges_ahead, job.starts[job.updates])
        first = max(job.starts[node] + job.edges_ahead, job.starts[node + 1])
        for rows in tensors:
            span = (job.heads - 1) * rows.head + rows.dim
            if rows.dim and span <= job.heads * rows.dim:  # or the heads lie apart
                for edge in range(first, stop):
                    for column in range(0, span, LINE):
                        prefetch(rows.start, job.sensors[edge] * rows.stride + column)


@inlined
def _scratch(job: Job, task: int) -> tuple[_Numbers, Room]:
    numbers, rows = matrix_of(job.numbers, task), matrix_of(job.rows, task)
    steps.fill(rows[0], job.rows.stride, 0.0)
    room = Room(
        steps.lists_of(job.lists, task, job.heads),
        rows_from(rows[0], 0, 0, 0),
        rows_from(rows[1], 1, job.features.dim, job.features.dim),
        rows_from(rows[2], job.heads * job.k.dim, job.k.dim, job.k.dim),
        job.feature_count,
    )
    return _Numbers(numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]), room


@inlined
def _share(job: Job, task: int) -> range:
    runs = job.batch * job.groups * job.parts
    return range(runs * task // job.tasks, runs * (task + 1) // job.tasks)


@step
def _run(job: Job, index: int) -> _Run:
    part, item = index % job.parts, index // job.parts
    sample, head = item // job.groups, item % job.groups * job.heads
    features = rows_of(job.features, sample, head)
    return _Run(
        sample,
        head,
        part,
        steps.cut(job.starts, job.updates, part, job.parts),
        steps.cut(job.starts, job.updates, part + 1, job.parts),
        Sieve(
            rows_of(job.real_updates, sample, head),
            rows_of(job.real_sensors, sample, head),
            rows_of(job.kept, sample, head),
            job.self_loops,
        ),
        rows_of(job.update_keys, sample, head),
        rows_of(job.sensor_keys, sample, head),
        rows_of(job.values, sample, head),
        rows_of(job.q, sample, head),
        _source(job.k, job.to_keys, job.key_columns, features, sample, head),
        _source(job.v, job.to_values, job.value_columns, features, sample, head),
        rows_of(job.vector, sample, head),
        rows_of(job.out, sample, head),
    )


@step
def _source(
    rows: Features, matrix: Features, columns: Features, features: Rows, sample: int, head: int
) -> Source:
    own = rows_of(rows, sample, head)
    return Source(own, rows_of(matrix, sample, head), rows_of(columns, sample, head), features)
