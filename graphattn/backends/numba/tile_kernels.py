"""The kernels of pattern + `dot`: for each sample, tile and head, score, normalise and mix.

They serve every kernel shape and head size. The backward pass recomputes the attention, so nothing
but the inputs is kept for it.
"""

from typing import Any, NamedTuple

from graphattn.backends.numba.job import Scratch, Strided, ints_of, matrix_of
from graphattn.backends.numba.matrix import add_transposed_product, multiply, transpose
from graphattn.backends.numba.simd import step
from graphattn.backends.numba.tile_cells import (
    Sizes,
    Tables,
    ahead,
    blank_rows,
    find_cells,
    gather,
    next_place,
    part,
    place_of,
    share,
    warm,
)
from graphattn.backends.numba.tile_softmax import Bias, normalise, unnormalise
from graphattn.backends.numba.tile_sums import Sum, clear, gather_sums, owned

CHUNK = 48
"""How many update cells are scored at a time."""


class Job(NamedTuple):
    tasks: int
    sizes: Sizes
    tables: Tables
    scale: float
    bias: Bias
    q: Strided
    k: Strided
    v: Strided
    out: Strided
    """The output, or in the backward pass its gradient."""
    dq: Strided
    dk: Sum
    dv: Sum
    first_group: int
    """Whether dK and dV have yet to be cleared."""
    blank: Scratch
    """A row of zeros that absent cells read, and a row that they write to."""
    nodes: Scratch
    deaf: Scratch
    """What to add to each sensor's score: 0, or −∞ if it is absent."""
    q_rows: Scratch
    k_rows: Scratch
    v_rows: Scratch
    out_rows: Scratch
    dq_rows: Scratch
    dk_rows: Scratch
    dv_rows: Scratch
    k_t: Scratch
    v_t: Scratch
    alpha: Scratch
    d_alpha: Scratch


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    n = job.sizes
    zeros, bin_ = blank_rows(job.blank, task)
    nodes, deaf = ints_of(job.nodes, task), matrix_of(job.deaf, task)[0]
    q, k, v = matrix_of(job.q_rows, task), matrix_of(job.k_rows, task), matrix_of(job.v_rows, task)
    out, k_t = matrix_of(job.out_rows, task), matrix_of(job.k_t, task)
    alpha = matrix_of(job.alpha, task)
    first, last = share(n, task, job.tasks)
    upcoming = place_of(n, first)
    for item in range(first, last):
        sample, tile, head = upcoming
        upcoming = next_place(n, sample, tile, head)
        if head == 0 or item == first:
            find_cells(nodes, deaf, job.tables, n, sample, tile)
        variant = _variant(job.bias, job.tables, tile)
        updates, sensors = ahead(job.tables, n, upcoming)
        gather(k, job.k, sample, head, nodes, 0, n.lanes, zeros)
        gather(v, job.v, sample, head, nodes, 0, n.sensors, zeros)
        warm(job.k, sensors, n.key_dim)
        transpose(k_t, k, n.lanes, 0, n.key_dim)
        warm(job.v, sensors, n.value_dim)
        for start in range(0, n.updates, CHUNK):
            rows = min(CHUNK, n.updates - start)
            gather(q, job.q, sample, head, nodes, n.lanes + start, rows, zeros)
            gather(out, job.out, sample, head, nodes, n.lanes + start, rows, bin_)
            multiply(alpha, q, k_t, rows, n.key_dim, n.lanes)
            warm(job.q, part(updates, start, rows), n.key_dim)
            normalise(alpha, rows, n, job.scale, deaf, job.bias, head, variant, start)
            warm(job.out, part(updates, start, rows), n.value_dim)
            multiply(out, alpha, v, rows, n.sensors, n.value_dim)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    n = job.sizes
    zeros, bin_ = blank_rows(job.blank, task)
    nodes, deaf = ints_of(job.nodes, task), matrix_of(job.deaf, task)[0]
    q, k, v = matrix_of(job.q_rows, task), matrix_of(job.k_rows, task), matrix_of(job.v_rows, task)
    d_out, dq = matrix_of(job.out_rows, task), matrix_of(job.dq_rows, task)
    dk, dv = matrix_of(job.dk_rows, task), matrix_of(job.dv_rows, task)
    k_t, v_t = matrix_of(job.k_t, task), matrix_of(job.v_t, task)
    alpha, d_alpha = matrix_of(job.alpha, task), matrix_of(job.d_alpha, task)
    first, last = share(n, task, job.tasks)
    upcoming = place_of(n, first)
    own_from = 0
    for item in range(first, last):
        sample, tile, head = upcoming
        upcoming = next_place(n, sample, tile, head)
        if item == first or (tile == 0 and head == 0):
            own_from, own_to = owned(job.dk, n, task, sample, first, last)
            if job.first_group:
                clear(job.dk.total, sample, own_from, own_to)
                clear(job.dv.total, sample, own_from, own_to)
        if head == 0 or item == first:
            find_cells(nodes, deaf, job.tables, n, sample, tile)
        variant = _variant(job.bias, job.tables, tile)
        updates, sensors = ahead(job.tables, n, upcoming)
        gather(k, job.k, sample, head, nodes, 0, n.lanes, zeros)
        gather(v, job.v, sample, head, nodes, 0, n.lanes, zeros)
        warm(job.k, sensors, n.key_dim)
        gather_sums(dk, job.dk, (task, sample, head), nodes, n.sensors, own_from, bin_)
        gather_sums(dv, job.dv, (task, sample, head), nodes, n.sensors, own_from, bin_)
        transpose(k_t, k, n.lanes, 0, n.key_dim)
        transpose(v_t, v, n.lanes, 0, n.value_dim)
        warm(job.v, sensors, n.value_dim)
        for start in range(0, n.updates, CHUNK):
            rows = min(CHUNK, n.updates - start)
            gather(q, job.q, sample, head, nodes, n.lanes + start, rows, zeros)
            gather(d_out, job.out, sample, head, nodes, n.lanes + start, rows, zeros)
            gather(dq, job.dq, sample, head, nodes, n.lanes + start, rows, bin_)
            multiply(alpha, q, k_t, rows, n.key_dim, n.lanes)
            warm(job.q, part(updates, start, rows), n.key_dim)
            multiply(d_alpha, d_out, v_t, rows, n.value_dim, n.lanes)
            warm(job.out, part(updates, start, rows), n.value_dim)
            normalise(alpha, rows, n, job.scale, deaf, job.bias, head, variant, start)
            warm(job.dq, part(updates, start, rows), n.key_dim)
            place = ((task * n.heads + head) * job.bias.variants + variant) * n.updates + start
            unnormalise(d_alpha, alpha, rows, n.lanes, job.scale, job.bias, place)
            add_transposed_product(dv, alpha, d_out, n.sensors, rows, n.value_dim)
            if start == 0:
                warm(job.dk.total, sensors, n.key_dim)
            add_transposed_product(dk, d_alpha, q, n.sensors, rows, n.key_dim)
            if start == 0:
                warm(job.dv.total, sensors, n.value_dim)
            multiply(dq, d_alpha, k, rows, n.sensors, n.key_dim)


@step
def _variant(bias: Bias, tables: Any, tile: int) -> int:
    return int(tables.variant[tile]) if bias.variants > 1 else 0
