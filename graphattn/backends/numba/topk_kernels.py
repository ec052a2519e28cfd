"""The kernels of Top-k + `gat`: for each sample and head, select, weigh, normalise and mix.

One matrix holds both the graph and the attention: `marks[j, i]` is `±nodes·softmax(q·k)[i, j]`,
positive where `i` picked `j`. The backward pass rebuilds it from each row's threshold.
"""

from typing import Any, NamedTuple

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
from graphattn.backends.numba.simd import WIDTH, Floats, advance, inlined, load, step, store
from graphattn.backends.numba.topk_rows import (
    Calibration,
    Setup,
    attend,
    unattend,
    unselect,
    unweigh,
)

CHUNK = 48
"""How many update nodes are weighed at a time; a multiple of every vector width."""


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
            attend(alpha, weights, picks, marks, s, job.calibration, terms, start, count)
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
            attend(alpha, weights, picks, marks, s, job.calibration, terms, start, count)
            d_out = _rows(rows, job.out, s, item, start, count, zeros)
            multiply(d_alpha, d_out, transposed, count, s.value_dim, s.lanes)
            add_transposed_product(sums, alpha, d_out, s.nodes, count, s.value_dim)
            for row in range(count):
                node = start + row
                unattend(d_alpha[row], alpha[row], s.lanes, terms, d_terms, node)
                unweigh(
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
                unselect(d_alpha[row], d_marks[node], picks[row], marks[node], s, node)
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


@inlined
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


@inlined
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
