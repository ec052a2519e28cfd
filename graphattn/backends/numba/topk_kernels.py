"""The kernels of Top-k + `gat`: for each sample and head, select, weigh, normalise and mix.

One matrix holds both the graph and the attention: `marks[j, i]` is `±nodes·softmax(q·k)[i, j]`,
positive where `i` picked `j`. The backward pass rebuilds it from each row's threshold.
"""

import math
from typing import Any, NamedTuple

from graphattn.backends.call import NEGATIVE_SLOPE
from graphattn.backends.numba.job import FloatsAt, Scratch, Strided, matrix_of, plane
from graphattn.backends.numba.matrix import (
    Matrix,
    add_transposed_product,
    copy,
    fill,
    multiply,
    transpose,
)
from graphattn.backends.numba.selection import find_threshold, mark_picks, score_range
from graphattn.backends.numba.simd import (
    LOWEST_POWER,
    WIDTH,
    Floats,
    Vector,
    add_to,
    advance,
    counting_from,
    exp,
    fma,
    largest,
    load,
    maximum,
    splat,
    step,
    store,
    total,
    where,
)
from graphattn.graphs.topk import MIN_WEIGHT, SYMMETRIES

CHUNK = 48
"""How many update nodes are weighed at a time; a multiple of every vector width."""
_NONE, _UPPER, _ALL = (SYMMETRIES.index(name) for name in ("none", "upper", "all"))


class Setup(NamedTuple):
    planes: int
    heads: int
    nodes: int
    lanes: int
    """The nodes, rounded up to whole vectors."""
    key_dim: int
    value_dim: int
    picks: int
    symmetry: int
    self_loops: int
    binary: int
    scale: float


class Calibration(NamedTuple):
    """Tables of `nodes × lanes`, read only if `present`."""

    present: int
    shift: FloatsAt
    gain: FloatsAt
    gradients: FloatsAt
    """`(tasks, 2, nodes, lanes)`."""


class Job(NamedTuple):
    tasks: int
    setup: Setup
    calibration: Calibration
    q: Strided
    k: Strided
    v: Strided
    terms: FloatsAt
    """`(planes, 2, lanes)`: GAT's update terms, then its sensor terms."""
    found: FloatsAt
    """`(planes, 2, lanes)`: each row's threshold, then its number of picked ties."""
    out: Strided
    """The output, or in the backward pass its gradient."""
    dq: Strided
    dk: Strided
    dv: Strided
    d_terms: FloatsAt
    zeros: Scratch
    rows: Scratch
    other_rows: Scratch
    marks: Scratch
    picks: Scratch
    weights: Scratch
    alpha: Scratch
    transposed: Scratch
    dense: Scratch
    """A copy of K or V without strides."""
    d_alpha: Scratch
    d_marks: Scratch
    sums: Scratch
    """dV and then dK, while they are summed."""


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    s = job.setup
    zeros = _zero_row(job.zeros, task)
    rows, marks = matrix_of(job.rows, task), matrix_of(job.marks, task)
    picks, weights = matrix_of(job.picks, task), matrix_of(job.weights, task)
    alpha, q_t = matrix_of(job.alpha, task), matrix_of(job.transposed, task)
    v = matrix_of(job.dense, task)
    for item in range(s.planes * task // job.tasks, s.planes * (task + 1) // job.tasks):
        terms = advance(job.terms, 2 * item * s.lanes)
        _score(marks, rows, q_t, job.q, job.k, s, item, zeros)
        _select(marks, job.marks.stride, s, advance(job.found, 2 * item * s.lanes), s.picks)
        copy(v, _rows(rows, job.v, s, item, 0, s.nodes, zeros), s.nodes, s.value_dim)
        for start in range(0, s.nodes, CHUNK):
            count = min(CHUNK, s.nodes - start)
            transpose(picks, marks, s.lanes, start, start + count)
            _attend(alpha, weights, picks, marks, s, job.calibration, terms, start, count)
            out = _rows(rows, job.out, s, item, start, count, zeros)
            multiply(out, alpha, v, count, s.nodes, s.value_dim)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    s = job.setup
    zeros = _zero_row(job.zeros, task)
    rows, other_rows = matrix_of(job.rows, task), matrix_of(job.other_rows, task)
    marks, d_marks = matrix_of(job.marks, task), matrix_of(job.d_marks, task)
    picks, weights = matrix_of(job.picks, task), matrix_of(job.weights, task)
    alpha, d_alpha = matrix_of(job.alpha, task), matrix_of(job.d_alpha, task)
    transposed, k = matrix_of(job.transposed, task), matrix_of(job.dense, task)
    sums = matrix_of(job.sums, task)
    d_tables = advance(job.calibration.gradients, task * 2 * s.nodes * s.lanes)
    for row in range(s.nodes, s.lanes):
        fill(d_marks[row], s.lanes, 0.0)
    for item in range(s.planes * task // job.tasks, s.planes * (task + 1) // job.tasks):
        terms = advance(job.terms, 2 * item * s.lanes)
        d_terms = advance(job.d_terms, 2 * item * s.lanes)
        _score(marks, rows, transposed, job.q, job.k, s, item, zeros)
        _select(marks, job.marks.stride, s, advance(job.found, 2 * item * s.lanes), 0)

        # Through GAT and the calibration, to the symmetrised attention.
        transpose(
            transposed, _rows(rows, job.v, s, item, 0, s.lanes, zeros), s.lanes, 0, s.value_dim
        )
        fill(sums[0], s.nodes * job.sums.stride, 0.0)
        fill(d_terms, 2 * s.lanes, 0.0)
        for start in range(0, s.nodes, CHUNK):
            count = min(CHUNK, s.nodes - start)
            transpose(picks, marks, s.lanes, start, start + count)
            _attend(alpha, weights, picks, marks, s, job.calibration, terms, start, count)
            d_out = _rows(rows, job.out, s, item, start, count, zeros)
            multiply(d_alpha, d_out, transposed, count, s.value_dim, s.lanes)
            add_transposed_product(sums, alpha, d_out, s.nodes, count, s.value_dim)
            for row in range(count):
                node = start + row
                _unattend(d_alpha[row], alpha[row], s.lanes, terms, d_terms, node)
                _unweigh(
                    d_marks[node], d_alpha[row], weights[row], picks[row], marks[node],
                    s, job.calibration, d_tables, node,
                )  # fmt: skip
        copy(_rows(rows, job.dv, s, item, 0, s.nodes, zeros), sums, s.nodes, s.value_dim)
        if s.binary:
            continue

        # Through the symmetrisation and the first softmax, to Q and K.
        copy(k, _rows(rows, job.k, s, item, 0, s.nodes, zeros), s.nodes, s.key_dim)
        fill(sums[0], s.nodes * job.sums.stride, 0.0)
        for start in range(0, s.nodes, CHUNK):
            count = min(CHUNK, s.nodes - start)
            transpose(picks, marks, s.lanes, start, start + count)
            transpose(d_alpha, d_marks, s.lanes, start, start + count)
            for row in range(count):
                node = start + row
                _unselect(d_alpha[row], d_marks[node], picks[row], marks[node], s, node)
            q = _rows(rows, job.q, s, item, start, count, zeros)
            dq = _rows(other_rows, job.dq, s, item, start, count, zeros)
            multiply(dq, d_alpha, k, count, s.nodes, s.key_dim)
            add_transposed_product(sums, d_alpha, q, s.nodes, count, s.key_dim)
        copy(_rows(rows, job.dk, s, item, 0, s.nodes, zeros), sums, s.nodes, s.key_dim)


@step
def _zero_row(scratch: Scratch, task: int) -> Floats:
    row = matrix_of(scratch, task)[0]
    fill(row, scratch.stride, 0.0)
    return row


@step
def _rows(
    table: Matrix, tensor: Strided, s: Setup, item: int, start: int, count: int, zeros: Floats
) -> Matrix:
    """Point `table` at `count` nodes of one sample and head; those past the last read zeros."""
    first = plane(tensor, item // s.heads, item % s.heads)
    for row in range(count):
        node = start + row
        table[row] = advance(first, node * tensor.node) if node < s.nodes else zeros
    return table


@step
def _score(
    scores: Matrix,
    rows: Matrix,
    q_t: Matrix,
    q: Strided,
    k: Strided,
    s: Setup,
    item: int,
    zeros: Floats,
) -> None:
    """`scores[j, i] = qᵢ·kⱼ`, the same bits in both passes."""
    transpose(q_t, _rows(rows, q, s, item, 0, s.lanes, zeros), s.lanes, 0, s.key_dim)
    multiply(scores, _rows(rows, k, s, item, 0, s.nodes, zeros), q_t, s.nodes, s.key_dim, s.lanes)


@step
def _select(marks: Matrix, stride: int, s: Setup, found: Floats, picks: int) -> None:
    """Turn scores into marks. With `picks` 0, `found` holds the thresholds already."""
    for lane in range(0, s.lanes, WIDTH):
        strip = advance(marks[0], lane)
        low, high = score_range(strip, stride, s.nodes)
        if picks:
            threshold, ties = find_threshold(strip, stride, s.nodes, picks, low, high)
            store(found, lane, threshold)
            store(found, s.lanes + lane, ties)
        threshold, ties = load(found, lane), load(found, s.lanes + lane)
        mark_picks(strip, stride, s.nodes, threshold, ties, high, s.scale, s.binary)
    for node in range(s.nodes):
        if s.self_loops:
            marks[node][node] = abs(marks[node][node])
        for lane in range(s.nodes, s.lanes):
            marks[node][lane] = 0


@step
def _lead(own: Vector, mirror: Vector, symmetry: int, node: int, lane: int) -> Vector:
    """Positive where symmetrising keeps `own`, `A[i, j]`; negative where `mirror`, `A[j, i]`."""
    if symmetry == _ALL:
        return own - mirror
    if symmetry == _NONE:
        return splat(1)
    return counting_from(lane - node) * (1 if symmetry == _UPPER else -1)


@step
def _symmetrised(picks: Floats, mirrors: Floats, symmetry: int, node: int, lane: int) -> Vector:
    own, mirror = load(picks, lane), load(mirrors, lane)
    return where(_lead(own, mirror, symmetry, node, lane) < 0, mirror, own)


@step
def _leaky(x: Vector) -> Vector:
    return maximum(x, x * NEGATIVE_SLOPE)


@step
def _attend(
    alpha: Matrix,
    weights: Matrix,
    picks: Matrix,
    marks: Matrix,
    s: Setup,
    calibration: Calibration,
    terms: Floats,
    start: int,
    count: int,
) -> None:
    """For `count` update nodes: the calibrated edge weights (0 if no edge), and GAT's attention."""
    sensor_terms = advance(terms, s.lanes)
    for row in range(count):
        node, line, own_weights = start + row, alpha[row], weights[row]
        own, mirrors, peaks = picks[row], marks[node], splat(-math.inf)
        for lane in range(0, s.lanes, WIDTH):
            attention = weight = _symmetrised(own, mirrors, s.symmetry, node, lane)
            if calibration.present:
                place = node * s.lanes + lane
                weight = (weight + load(calibration.shift, place)) * load(calibration.gain, place)
            no_edge = attention <= 0  # a NaN counts as an edge, so that it shows in the output
            store(own_weights, lane, where(no_edge, 0, maximum(weight, MIN_WEIGHT)))
            peaks = maximum(peaks, where(no_edge, -math.inf, load(sensor_terms, lane)))
        update_term = splat(terms[node])
        peak, sums = _leaky(update_term + largest(peaks)), splat(0)
        for lane in range(0, s.lanes, WIDTH):
            weight = load(own_weights, lane)
            power = _leaky(update_term + load(sensor_terms, lane)) - peak
            raised = where((weight == 0) | (power < LOWEST_POWER), 0, weight * exp(power))
            store(line, lane, raised)
            sums += raised
        inverse = 1 / maximum(total(sums), MIN_WEIGHT / 2)  # the peak alone adds its weight
        for lane in range(0, s.lanes, WIDTH):
            store(line, lane, load(line, lane) * inverse)


@step
def _unattend(
    gradient: Floats, alpha: Floats, lanes: int, terms: Floats, d_terms: Floats, node: int
) -> None:
    """Turn one row's gradient of `α` into that of its logits, and sum those of GAT's terms."""
    sums = splat(0)
    for lane in range(0, lanes, WIDTH):
        sums = fma(load(alpha, lane), load(gradient, lane), sums)
    mean, update_term, sums = total(sums), terms[node], splat(0)
    for lane in range(0, lanes, WIDTH):
        d_logit = load(alpha, lane) * (load(gradient, lane) - mean)
        store(gradient, lane, d_logit)
        positive = load(terms, lanes + lane) + update_term > 0
        d_term = where(positive, d_logit, d_logit * NEGATIVE_SLOPE)
        add_to(d_terms, lanes + lane, d_term)
        sums += d_term
    d_terms[node] = total(sums)


@step
def _unweigh(
    out: Floats,
    d_logits: Floats,
    weights: Floats,
    picks: Floats,
    mirrors: Floats,
    s: Setup,
    calibration: Calibration,
    d_tables: Floats,
    node: int,
) -> None:
    """From one row's gradient of `log w`, those of the symmetrised attention and of the tables."""
    for lane in range(0, s.lanes, WIDTH):
        weight = load(weights, lane)
        gradient = where(weight <= MIN_WEIGHT, 0, load(d_logits, lane) / weight)
        if calibration.present:
            place = node * s.lanes + lane
            shifted = _symmetrised(picks, mirrors, s.symmetry, node, lane)
            shifted += load(calibration.shift, place)
            add_to(d_tables, s.nodes * s.lanes + place, gradient * shifted)
            gradient *= load(calibration.gain, place)
            add_to(d_tables, place, gradient)
        store(out, lane, gradient)


@step
def _unselect(
    line: Floats, d_own: Floats, picks: Floats, mirrors: Floats, s: Setup, node: int
) -> None:
    """Turn `line`, the gradient of `A[:, i]` after symmetrising, into that of the scores of `i`."""
    sums = splat(0)
    for lane in range(0, s.lanes, WIDTH):
        own, gradient = load(picks, lane), load(d_own, lane)
        if s.symmetry != _NONE:
            lead = _lead(own, load(mirrors, lane), s.symmetry, node, lane)
            gradient = (gradient + load(line, lane)) * where(lead > 0, 1, where(lead < 0, 0, 0.5))
        gradient = where(own > 0, gradient, 0)
        store(line, lane, gradient)
        sums = fma(gradient, own, sums)
    mean = splat(total(sums)) / s.nodes
    for lane in range(0, s.lanes, WIDTH):
        store(line, lane, abs(load(picks, lane)) * s.scale * (load(line, lane) - mean))
