"""How much of each tile's attention each group of a routed graph gets, heard as its mean."""

from typing import Any, NamedTuple

from graphattn.core.backends.numba.blocks import Rows, Strip, block_of, fill, point_at
from graphattn.core.backends.numba.job import (
    FloatsAt,
    IntsAt,
    Scratch,
    Strided,
    matrix_of,
    plane,
    skip,
)
from graphattn.core.backends.numba.products import Frame, product
from graphattn.core.backends.numba.simd import (
    LOWEST_POWER,
    WIDTH,
    Floats,
    Vector,
    advance,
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
from graphattn.core.forms.routed import TILE_CELLS


class Job(NamedTuple):
    tasks: int
    planes: int
    heads: int
    tiles: int
    groups: int
    dim: int
    scale: float
    pair: int
    """The address of that product."""
    q: Strided
    cells: IntsAt
    """`(batch, tiles, TILE_CELLS)` update nodes, the real ones first and then −1."""
    means: FloatsAt
    """`(planes, groups, dim)`."""
    log_sizes: FloatsAt
    """`(batch, groups)`."""
    votes: FloatsAt
    """`(planes, tiles, groups)`."""
    zeros: Scratch
    q_rows: Scratch
    mean_rows: Scratch
    scores: Scratch
    spare: Scratch
    sums: Scratch


def kernel(jobs: Any, task: int) -> None:
    job = jobs[0]
    zeros, sums = matrix_of(job.zeros, task)[0], matrix_of(job.sums, task)[0]
    q, means = matrix_of(job.q_rows, task), matrix_of(job.mean_rows, task)
    scores, spare = block_of(job.scores, task), block_of(job.spare, task)
    fill(zeros, job.dim // WIDTH, 0.0)
    items = job.planes * job.tiles
    for item in range(items * task // job.tasks, items * (task + 1) // job.tasks):
        own, tile = item // job.tiles, item % job.tiles
        sample, head = own // job.heads, own % job.heads
        cells, real = skip(job.cells, (sample * job.tiles + tile) * TILE_CELLS), 0
        while real < TILE_CELLS and cells[real] >= 0:
            real += 1
        point_at(q, cells, TILE_CELLS, plane(job.q, sample, head), job.q.node, zeros)
        for group in range(job.groups):
            means[group] = advance(job.means, (own * job.groups + group) * job.dim)
        frame = Frame(real + -real % WIDTH, job.groups, spare)
        product(job.pair, frame, scores, Rows(q, q), Rows(means, means), job.dim, job.scale)
        fill(sums, job.groups, 0.0)
        log_sizes = advance(job.log_sizes, sample * job.groups)
        for lane in range(0, real, WIDTH):
            _add_softmax(sums, scores[lane], log_sizes, job.groups, counting_from(lane) < real)
        votes = advance(job.votes, item * job.groups)
        for group in range(job.groups):
            share = total(load(sums, group * WIDTH))
            votes[group] = share if share > 0 else 0  # also for a NaN


@step
def _add_softmax(sums: Strip, scores: Strip, log_sizes: Floats, groups: int, real: Vector) -> None:
    peak, weight = splat(-3e38), splat(0)
    for group in range(groups):
        peak = maximum(peak, load(scores, group * WIDTH) + log_sizes[group])
    for group in range(groups):
        power = load(scores, group * WIDTH) + log_sizes[group] - peak
        raised = where(power < LOWEST_POWER, 0, exp(power))
        store(scores, group * WIDTH, raised)
        weight += raised
    share = where(real, 1 / maximum(weight, 0.5), 0)  # the peak alone adds 1
    for place in range(0, groups * WIDTH, WIDTH):
        store(sums, place, fma(load(scores, place), share, load(sums, place)))
