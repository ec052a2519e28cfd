"""The kernels of pattern + `dot`: for each sample, tile and head, score, normalise and mix.

They serve every kernel shape and head size. The backward pass recomputes the attention, so nothing
but the inputs is kept for it.
"""

import math
from typing import Any, NamedTuple

from graphattn.backends.numba.job import (
    FloatsAt,
    IntsAt,
    Scratch,
    Strided,
    ints_of,
    matrix_of,
    plane,
)
from graphattn.backends.numba.matrix import (
    Matrix,
    add_transposed_product,
    dots,
    fill,
    multiply,
    transpose,
)
from graphattn.backends.numba.simd import (
    LOWEST_POWER,
    WIDTH,
    Floats,
    add_to,
    advance,
    exp,
    fma,
    largest,
    load,
    load_within,
    maximum,
    prefetch,
    splat,
    step,
    store,
    total,
    where,
)

CHUNK = 48
"""How many update cells are scored at a time."""
_FEW = 4
"""Below so many update cells, dot products are cheaper than transposing the sensors."""


class Sizes(NamedTuple):
    batch: int
    heads: int
    nodes: int
    tiles: int
    updates: int
    sensors: int
    lanes: int
    """The sensors, rounded up to whole vectors."""
    key_dim: int
    value_dim: int


class Tables(NamedTuple):
    update: IntsAt
    sensor: IntsAt
    variant: IntsAt
    masked: int
    mask: IntsAt
    """`(batch, nodes)`, 0 for padding; read only if `masked`."""


class Bias(NamedTuple):
    """`(heads, variants, updates, sensors)`. With no variants there is no bias."""

    variants: int
    values: Strided
    gradient: FloatsAt
    """Contiguous `(tasks, heads, variants, updates, lanes)`."""


class Spill(NamedTuple):
    """Where a task that starts inside a sample sums that sample's dK and dV, by task."""

    dk: Strided
    dv: Strided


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
    dk: Strided
    dv: Strided
    spill: Spill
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
    zeros, bin_ = _blank_rows(job.blank, task)
    nodes, deaf = ints_of(job.nodes, task), matrix_of(job.deaf, task)[0]
    q, k, v = matrix_of(job.q_rows, task), matrix_of(job.k_rows, task), matrix_of(job.v_rows, task)
    out, k_t = matrix_of(job.out_rows, task), matrix_of(job.k_t, task)
    alpha = matrix_of(job.alpha, task)
    first, last = _share(n, task, job.tasks)
    upcoming = _place(n, first)
    for item in range(first, last):
        sample, tile, head = upcoming
        upcoming = _next(n, sample, tile, head)
        if head == 0 or item == first:
            _find_cells(nodes, deaf, job.tables, n, sample, tile)
        variant = _variant(job.bias, job.tables, tile)
        updates, sensors = _ahead(job.tables, n, upcoming)
        _gather(k, job.k, sample, head, nodes, 0, n.lanes, zeros)
        _gather(v, job.v, sample, head, nodes, 0, n.sensors, zeros)
        _warm(job.k, sensors, n.key_dim)
        if n.updates >= _FEW:
            transpose(k_t, k, n.lanes, 0, n.key_dim)
        _warm(job.v, sensors, n.value_dim)
        for start in range(0, n.updates, CHUNK):
            rows = min(CHUNK, n.updates - start)
            _gather(q, job.q, sample, head, nodes, n.lanes + start, rows, zeros)
            _gather(out, job.out, sample, head, nodes, n.lanes + start, rows, bin_)
            _score(alpha, q, k, k_t, rows, n.key_dim, n)
            _warm(job.q, _part(updates, start, rows), n.key_dim)
            _normalise(alpha, rows, n, job.scale, deaf, job.bias, head, variant, start)
            _warm(job.out, _part(updates, start, rows), n.value_dim)
            multiply(out, alpha, v, rows, n.sensors, n.value_dim)


def backward(jobs: Any, task: int) -> None:
    job = jobs[0]
    n = job.sizes
    zeros, bin_ = _blank_rows(job.blank, task)
    nodes, deaf = ints_of(job.nodes, task), matrix_of(job.deaf, task)[0]
    q, k, v = matrix_of(job.q_rows, task), matrix_of(job.k_rows, task), matrix_of(job.v_rows, task)
    d_out, dq = matrix_of(job.out_rows, task), matrix_of(job.dq_rows, task)
    dk, dv = matrix_of(job.dk_rows, task), matrix_of(job.dv_rows, task)
    k_t, v_t = matrix_of(job.k_t, task), matrix_of(job.v_t, task)
    alpha, d_alpha = matrix_of(job.alpha, task), matrix_of(job.d_alpha, task)
    first, last = _share(n, task, job.tasks)
    upcoming = _place(n, first)
    dk_sum, dv_sum, slot = job.spill.dk, job.spill.dv, task
    for item in range(first, last):
        sample, tile, head = upcoming
        upcoming = _next(n, sample, tile, head)
        if tile == 0 and head == 0:
            dk_sum, dv_sum, slot = job.dk, job.dv, sample
            if job.first_group:
                fill(plane(dk_sum, sample, 0), n.nodes * n.heads * n.key_dim, 0.0)
                fill(plane(dv_sum, sample, 0), n.nodes * n.heads * n.value_dim, 0.0)
        if head == 0 or item == first:
            _find_cells(nodes, deaf, job.tables, n, sample, tile)
        variant = _variant(job.bias, job.tables, tile)
        updates, sensors = _ahead(job.tables, n, upcoming)
        _gather(k, job.k, sample, head, nodes, 0, n.lanes, zeros)
        _gather(v, job.v, sample, head, nodes, 0, n.lanes, zeros)
        _warm(job.k, sensors, n.key_dim)
        _gather(dk, dk_sum, slot, head, nodes, 0, n.sensors, bin_)
        _gather(dv, dv_sum, slot, head, nodes, 0, n.sensors, bin_)
        if n.updates >= _FEW:
            transpose(k_t, k, n.lanes, 0, n.key_dim)
            transpose(v_t, v, n.lanes, 0, n.value_dim)
        _warm(job.v, sensors, n.value_dim)
        for start in range(0, n.updates, CHUNK):
            rows = min(CHUNK, n.updates - start)
            _gather(q, job.q, sample, head, nodes, n.lanes + start, rows, zeros)
            _gather(d_out, job.out, sample, head, nodes, n.lanes + start, rows, zeros)
            _gather(dq, job.dq, sample, head, nodes, n.lanes + start, rows, bin_)
            _score(alpha, q, k, k_t, rows, n.key_dim, n)
            _warm(job.q, _part(updates, start, rows), n.key_dim)
            _score(d_alpha, d_out, v, v_t, rows, n.value_dim, n)
            _warm(job.out, _part(updates, start, rows), n.value_dim)
            _normalise(alpha, rows, n, job.scale, deaf, job.bias, head, variant, start)
            _warm(job.dq, _part(updates, start, rows), n.key_dim)
            place = ((task * n.heads + head) * job.bias.variants + variant) * n.updates + start
            _unnormalise(d_alpha, alpha, rows, n.lanes, job.scale, job.bias, place)
            add_transposed_product(dv, alpha, d_out, n.sensors, rows, n.value_dim)
            if start == 0:
                _warm(job.dk, sensors, n.key_dim)
            add_transposed_product(dk, d_alpha, q, n.sensors, rows, n.key_dim)
            if start == 0:
                _warm(job.dv, sensors, n.value_dim)
            multiply(dq, d_alpha, k, rows, n.sensors, n.key_dim)


@step
def _share(n: Sizes, task: int, tasks: int) -> tuple[int, int]:
    items = n.batch * n.tiles * n.heads
    return items * task // tasks, items * (task + 1) // tasks


@step
def _place(n: Sizes, item: int) -> tuple[int, int, int]:
    return item // (n.tiles * n.heads), item // n.heads % n.tiles, item % n.heads


@step
def _next(n: Sizes, sample: int, tile: int, head: int) -> tuple[int, int, int]:
    if head + 1 < n.heads:
        return sample, tile, head + 1
    return (sample, tile + 1, 0) if tile + 1 < n.tiles else (sample + 1, 0, 0)


@step
def _variant(bias: Bias, tables: Any, tile: int) -> int:
    return int(tables.variant[tile]) if bias.variants > 1 else 0


@step
def _blank_rows(blank: Scratch, task: int) -> tuple[Floats, Floats]:
    rows = matrix_of(blank, task)
    fill(rows[0], 2 * blank.stride, 0.0)
    return rows[0], rows[1]


@step
def _find_cells(nodes: Any, deaf: Floats, tables: Any, n: Sizes, sample: int, tile: int) -> None:
    """List the tile's sensors and then its update cells, with −1 for absent and padded ones."""
    for cell in range(n.sensors):
        nodes[cell] = tables.sensor[tile * n.sensors + cell]
    for cell in range(n.sensors, n.lanes):
        nodes[cell] = -1
    for cell in range(n.updates):
        nodes[n.lanes + cell] = tables.update[tile * n.updates + cell]
    if tables.masked:
        for cell in range(n.lanes + n.updates):
            if nodes[cell] >= 0 and not tables.mask[sample * n.nodes + nodes[cell]]:
                nodes[cell] = -1
    for cell in range(n.lanes):
        deaf[cell] = 0.0 if nodes[cell] >= 0 else -math.inf


@step
def _gather(
    rows: Matrix,
    tensor: Strided,
    sample: int,
    head: int,
    nodes: Any,
    start: int,
    count: int,
    absent: Floats,
) -> None:
    first = plane(tensor, sample, head)
    for row in range(count):
        node = nodes[start + row]
        rows[row] = advance(first, node * tensor.node) if node >= 0 else absent


class _Cells(NamedTuple):
    """A run of entries of an index table, for one sample and head."""

    table: Any
    start: int
    stop: int
    sample: int
    head: int


@step
def _ahead(tables: Any, n: Sizes, place: tuple[int, int, int]) -> tuple[_Cells, _Cells]:
    """The update and sensor cells to prefetch. Small kernels find theirs in the cache anyway."""
    sample, tile, head = place
    end = tile + 1 if sample < n.batch and n.updates >= _FEW else tile
    return (
        _Cells(tables.update, tile * n.updates, end * n.updates, sample, head),
        _Cells(tables.sensor, tile * n.sensors, end * n.sensors, sample, head),
    )


@step
def _part(cells: _Cells, start: int, count: int) -> _Cells:
    stop = min(cells.start + start + count, cells.stop)
    return _Cells(cells.table, cells.start + start, stop, cells.sample, cells.head)


@step
def _warm(tensor: Strided, cells: _Cells, dim: int) -> None:
    """Prefetch rows for the next tile. Calls are spread out, as only so many can be under way."""
    first = plane(tensor, cells.sample, cells.head)
    for cell in range(cells.start, cells.stop):
        row = max(cells.table[cell], 0) * tensor.node
        for column in range(0, dim, 16):
            prefetch(first, row + column)


@step
def _score(out: Matrix, x: Matrix, y: Matrix, y_t: Matrix, rows: int, dim: int, n: Sizes) -> None:
    """`out = x·yᵀ`."""
    if n.updates >= _FEW:
        multiply(out, x, y_t, rows, dim, n.lanes)
        return
    for row in range(rows):
        for lane in range(0, n.lanes, WIDTH):
            store(out[row], lane, dots(x[row], y, lane, dim))


@step
def _normalise(
    scores: Matrix,
    rows: int,
    n: Sizes,
    scale: float,
    deaf: Floats,
    bias: Bias,
    head: int,
    variant: int,
    start: int,
) -> None:
    """Turn each row into `softmax(scale·scores + bias)`, or into zeros if it hears nobody."""
    table = plane(bias.values, head, variant)
    for row in range(rows):
        line, own_bias = scores[row], advance(table, (start + row) * bias.values.node)
        peaks = splat(-3e38)
        for lane in range(0, n.lanes, WIDTH):
            logit = fma(load(line, lane), scale, load(deaf, lane))
            if bias.variants:
                logit += load_within(own_bias, lane, n.sensors)
            store(line, lane, logit)
            peaks = maximum(peaks, logit)
        peak, sums = largest(peaks), splat(0)
        for lane in range(0, n.lanes, WIDTH):
            power = load(line, lane) - peak
            raised = where(power < LOWEST_POWER, 0, exp(power))
            store(line, lane, raised)
            sums += raised
        inverse = 1 / maximum(total(sums), 0.5)  # the peak alone adds 1
        for lane in range(0, n.lanes, WIDTH):
            store(line, lane, load(line, lane) * inverse)


@step
def _unnormalise(
    gradient: Matrix, alpha: Matrix, rows: int, lanes: int, scale: float, bias: Bias, place: int
) -> None:
    """Turn the gradient of the attention into that of the scores, and add it to the bias's."""
    for row in range(rows):
        line, weights = gradient[row], alpha[row]
        sums = splat(0)
        for lane in range(0, lanes, WIDTH):
            sums = fma(load(weights, lane), load(line, lane), sums)
        mean = total(sums)
        for lane in range(0, lanes, WIDTH):
            d_logit = load(weights, lane) * (load(line, lane) - mean)
            store(line, lane, d_logit * scale)
            if bias.variants:
                add_to(bias.gradient, (place + row) * lanes + lane, d_logit)
