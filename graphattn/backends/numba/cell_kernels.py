"""The kernels of pattern + `dot` where each tile updates one cell, as in neighbourhood attention.

One such tile is too little work to fill a vector, so a *strip* of `WIDTH` tiles runs together, a
tile a lane. They take the `Job` of the tile kernels, with a strip as a tile: its `updates` are the
lanes, and its `sensors` run lane by lane through the kernel's first sensor cell, then its second.
"""

from typing import Any

from graphattn.backends.numba.job import ints_of, matrix_of, plane
from graphattn.backends.numba.matrix import Matrix, mix_lanes, pair_dots
from graphattn.backends.numba.simd import (
    LOWEST_POWER,
    WIDTH,
    Floats,
    counting_from,
    exp,
    fma,
    load,
    maximum,
    splat,
    step,
    store,
    total,
    where,
)
from graphattn.backends.numba.tile_cells import (
    Sizes,
    blank_rows,
    find_cells,
    gather,
    next_place,
    place_of,
    share,
)
from graphattn.backends.numba.tile_softmax import Bias
from graphattn.backends.numba.tile_sums import clear, gather_sums, owned

_MIXED = -1


def forward(jobs: Any, task: int) -> None:
    job = jobs[0]
    n = job.sizes
    zeros, bin_ = blank_rows(job.blank, task)
    nodes, deaf = ints_of(job.nodes, task), matrix_of(job.deaf, task)[0]
    q, k, v = matrix_of(job.q_rows, task), matrix_of(job.k_rows, task), matrix_of(job.v_rows, task)
    out, alpha = matrix_of(job.out_rows, task), matrix_of(job.alpha, task)[0]
    first, last = share(n, task, job.tasks)
    sample, strip, head = place_of(n, first)
    for item in range(first, last):
        if head == 0 or item == first:
            find_cells(nodes, deaf, job.tables, n, sample, strip)
        gather(q, job.q, sample, head, nodes, n.lanes, WIDTH, zeros)
        gather(k, job.k, sample, head, nodes, 0, n.lanes, zeros)
        gather(v, job.v, sample, head, nodes, 0, n.lanes, zeros)
        gather(out, job.out, sample, head, nodes, n.lanes, WIDTH, bin_)
        _score(alpha, q, k, n.lanes, n.key_dim, job.scale)
        _add_bias(alpha, job.bias, job.tables.variant, n, strip, head)
        _normalise(alpha, deaf, n.lanes)
        _mix(out, alpha, v, n.lanes, n.value_dim)
        sample, strip, head = next_place(n, sample, strip, head)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    n = job.sizes
    zeros, bin_ = blank_rows(job.blank, task)
    nodes, deaf = ints_of(job.nodes, task), matrix_of(job.deaf, task)[0]
    own, rows = matrix_of(job.q_rows, task), matrix_of(job.v_rows, task)
    d_out, k = matrix_of(job.out_rows, task), matrix_of(job.k_rows, task)
    alpha, d_alpha = matrix_of(job.alpha, task)[0], matrix_of(job.d_alpha, task)[0]
    first, last = share(n, task, job.tasks)
    sample, strip, head = place_of(n, first)
    own_from = 0
    for item in range(first, last):
        if item == first or (strip == 0 and head == 0):
            own_from, own_to = owned(job.dk, n, task, sample, first, last)
            if job.first_group:
                clear(job.dk.total, sample, own_from, own_to)
                clear(job.dv.total, sample, own_from, own_to)
        if head == 0 or item == first:
            find_cells(nodes, deaf, job.tables, n, sample, strip)
        gather(own, job.q, sample, head, nodes, n.lanes, WIDTH, zeros)
        gather(k, job.k, sample, head, nodes, 0, n.lanes, zeros)
        _score(alpha, own, k, n.lanes, n.key_dim, job.scale)
        _add_bias(alpha, job.bias, job.tables.variant, n, strip, head)
        _normalise(alpha, deaf, n.lanes)

        gather(d_out, job.out, sample, head, nodes, n.lanes, WIDTH, zeros)
        gather(rows, job.v, sample, head, nodes, 0, n.lanes, zeros)
        _score(d_alpha, d_out, rows, n.lanes, n.value_dim, 1.0)
        _unnormalise(d_alpha, alpha, n.lanes)
        _sum_bias(job.bias, d_alpha, job.tables.variant, n, strip, task * n.heads + head)
        for place in range(0, n.lanes, WIDTH):
            store(d_alpha, place, load(d_alpha, place) * job.scale)

        gather_sums(rows, job.dv, (task, sample, head), nodes, n.lanes, own_from, bin_)
        _scatter(rows, alpha, d_out, n.lanes, n.value_dim)
        gather_sums(rows, job.dk, (task, sample, head), nodes, n.lanes, own_from, bin_)
        _scatter(rows, d_alpha, own, n.lanes, n.key_dim)
        gather(own, job.dq, sample, head, nodes, n.lanes, WIDTH, bin_)
        _mix(own, d_alpha, k, n.lanes, n.key_dim)
        sample, strip, head = next_place(n, sample, strip, head)


@step
def _score(out: Floats, x: Matrix, y: Matrix, length: int, dim: int, scale: float) -> None:
    for place in range(0, length, WIDTH):
        store(out, place, pair_dots(x, y, place, dim) * scale)


@step
def _common_variant(bias: Bias, variants: Any, strip: int) -> int:
    if bias.variants == 1:
        return 0
    for lane in range(1, WIDTH):
        if variants[strip * WIDTH + lane] != variants[strip * WIDTH]:
            return _MIXED
    return int(variants[strip * WIDTH])


@step
def _add_bias(logits: Floats, bias: Bias, variants: Any, n: Sizes, strip: int, head: int) -> None:
    if not bias.variants:
        return
    common = _common_variant(bias, variants, strip)
    if common != _MIXED:
        table = plane(bias.values, head, common)
        for cell in range(n.lanes // WIDTH):
            store(logits, cell * WIDTH, load(logits, cell * WIDTH) + table[cell])
        return
    for lane in range(WIDTH):
        table = plane(bias.values, head, variants[strip * WIDTH + lane])
        for cell in range(n.lanes // WIDTH):
            logits[cell * WIDTH + lane] += table[cell]


@step
def _sum_bias(bias: Bias, d_logits: Floats, variants: Any, n: Sizes, strip: int, own: int) -> None:
    """Add to the gradient of table number `own`, counted over tasks and heads."""
    if not bias.variants:
        return
    sums: Floats = bias.gradient
    cells, common = n.lanes // WIDTH, _common_variant(bias, variants, strip)
    if common != _MIXED:
        start = (own * bias.variants + common) * cells
        for cell in range(cells):
            sums[start + cell] += total(load(d_logits, cell * WIDTH))
        return
    for lane in range(WIDTH):
        start = (own * bias.variants + variants[strip * WIDTH + lane]) * cells
        for cell in range(cells):
            sums[start + cell] += d_logits[cell * WIDTH + lane]


@step
def _normalise(logits: Floats, deaf: Floats, length: int) -> None:
    """A softmax down each lane; zeros in a lane that hears nobody."""
    peak, sums = splat(-3e38), splat(0)
    for place in range(0, length, WIDTH):
        peak = maximum(peak, load(logits, place) + load(deaf, place))
    for place in range(0, length, WIDTH):
        power = load(logits, place) + load(deaf, place) - peak
        raised = where(power < LOWEST_POWER, 0, exp(power))
        store(logits, place, raised)
        sums += raised
    inverse = 1 / maximum(sums, 0.5)  # the peak alone adds 1
    for place in range(0, length, WIDTH):
        store(logits, place, load(logits, place) * inverse)


@step
def _unnormalise(gradient: Floats, alpha: Floats, length: int) -> None:
    mean = splat(0)
    for place in range(0, length, WIDTH):
        mean = fma(load(alpha, place), load(gradient, place), mean)
    for place in range(0, length, WIDTH):
        store(gradient, place, load(alpha, place) * (load(gradient, place) - mean))


@step
def _mix(out: Matrix, weights: Floats, x: Matrix, length: int, dim: int) -> None:
    for column in range(0, dim, WIDTH):
        mix_lanes(out, weights, x, length, min(column, dim - WIDTH))


@step
def _scatter(out: Matrix, weights: Floats, x: Matrix, length: int, dim: int) -> None:
    """Add each lane's row of `x`, weighted, to the rows of its sensors."""
    for lane in range(WIDTH):
        for column in range(0, dim, WIDTH):
            start = min(column, dim - WIDTH)
            own = where(counting_from(start) < column, 0, load(x[lane], start))
            for place in range(lane, length, WIDTH):
                store(out[place], start, fma(own, weights[place], load(out[place], start)))
