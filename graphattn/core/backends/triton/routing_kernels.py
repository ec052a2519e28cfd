"""A routed graph's choice, as `backends/torch/routing.py` defines it.

`order` is `(planes, groups × size)`: each sample and head's sensors as sorted so far, and −1 where
there is none. A level's *parts* are runs of whole groups in it. `plan` is a `routing.RoutingPlan`.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from graphattn.core.backends import routed
from graphattn.core.backends.triton.launch import End, Features, Numbers, kernel, step
from graphattn.core.backends.triton.steps import NOTHING, Rows, gather, known
from graphattn.core.backends.triton.tile_tasks import plane_of

TAME = tl.constexpr(routed.TAME)
SAMPLE, GOLDEN, TURN = (tl.constexpr(n) for n in (routed.SAMPLE, routed.GOLDEN, routed.TURN))
KEYS = tl.constexpr(32)
"""How many keys, or means, a step takes."""
_SCANNED = tl.constexpr(512)


class Halving(NamedTuple):
    """One level's tensors. The sizes are `varying`."""

    k: Features
    real: Numbers
    order: Tensor
    axes: Tensor
    """`(planes × parts, 2, plan.chunk)`: each part's mean and its principal direction."""
    heads: int
    groups: int
    size: int
    level: int
    end: End = None


@step
def _sensors(at: Halving, listed: tl.tensor, plane: tl.tensor, inside: tl.tensor) -> Rows:
    """The sensors at these pointers. The real ones are live."""
    nodes = tl.load(listed, inside, other=-1)
    rows = Rows(plane // known(at.heads), plane % known(at.heads), nodes, nodes >= 0)
    real = tl.load(plane_of(at.real, rows) + nodes, rows.live, other=0) != 0
    return Rows(rows.sample, rows.head, nodes, real)


@step
def _take_sample(
    at: Halving, part: tl.tensor, sample: tl.tensor, plane: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """List some of the part's real sensors in `sample`, and count them."""
    lanes, real, count = tl.arange(0, _SCANNED), length * 0, length * 0
    for start in range(0, length, _SCANNED):
        rows = _sensors(at, part + start + lanes, plane, start + lanes < length)
        real += tl.sum(rows.live.to(tl.int32))
    for start in range(0, length, _SCANNED):
        rows = _sensors(at, part + start + lanes, plane, start + lanes < length)
        taken = (rows.live & (rows.nodes * GOLDEN % TURN * real < SAMPLE * TURN)).to(tl.int32)
        tl.store(sample + count + tl.cumsum(taken, 0) - 1, rows.nodes, taken != 0)
        count += tl.sum(taken)
    tl.debug_barrier()
    return count


@step
def _centred(
    at: Halving, listed: tl.tensor, plane: tl.tensor, left: tl.tensor, mean: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The next keys of a list that has so many `left`, less `mean`. Past its end they are zero."""
    rows = _sensors(at, listed + tl.arange(0, KEYS), plane, tl.arange(0, KEYS) < left)
    return tl.where(rows.live[:, None], gather(at.k, rows, 0, plan) - mean[None, :], 0.0)


@step
def _unit(x: tl.tensor) -> tl.tensor:
    return x / tl.maximum(tl.sqrt(tl.sum(x * x)), 1e-12)


@kernel()
def principal_axes(at: Halving, samples: tl.tensor, plan: tl.constexpr) -> None:
    """A program for each plane and part. `samples` is scratch, shaped as `order`."""
    number, level = tl.program_id(0).to(tl.int64), known(at.level)
    plane, part = number >> level, number - (number >> level << level)
    first, end = part * known(at.groups) >> level, (part + 1) * known(at.groups) >> level
    corner = (plane * known(at.groups) + first) * known(at.size)
    length, sample = ((end - first) * known(at.size)).to(tl.int32), samples + corner
    count = _take_sample(at, at.order + corner, sample, plane, length)

    zero = tl.full((plan.chunk,), 0, tl.float32)
    mean, direction, longest = zero, zero, tl.full((), 0, tl.float32)
    for start in range(0, count, KEYS):
        mean += tl.sum(_centred(at, sample + start, plane, count - start, zero, plan), 0)
    mean /= tl.maximum(count, 1)
    for start in range(0, count, KEYS):
        keys = _centred(at, sample + start, plane, count - start, mean, plan)
        most, farthest = tl.max(tl.sum(keys * keys, 1), 0, return_indices=True)
        own = tl.sum(tl.where(tl.arange(0, KEYS)[:, None] == farthest, keys, 0.0), 0)
        direction, longest = tl.where(most > longest, own, direction), tl.maximum(most, longest)
    for _ in range(2):
        before, direction = _unit(direction), zero
        for start in range(0, count, KEYS):
            keys = _centred(at, sample + start, plane, count - start, mean, plan)
            direction += tl.sum(keys * tl.sum(keys * before[None, :], 1)[:, None], 0)
    axes = at.axes + number * 2 * plan.chunk + tl.arange(0, plan.chunk)
    tl.store(axes, mean)
    tl.store(axes + plan.chunk, _unit(direction))


@kernel()
def heights(at: Halving, ranks: tl.tensor, plan: tl.constexpr) -> None:
    """For each place of `order`, a number that sorts by plane, then by part, then by height."""
    length, level = known(at.groups) * known(at.size), known(at.level)
    blocks = (length + KEYS - 1) // KEYS
    plane = (tl.program_id(0) // blocks).to(tl.int64)
    places = tl.program_id(0) % blocks * KEYS + tl.arange(0, KEYS)
    rows = _sensors(at, at.order + plane * length + places, plane, places < length)
    group = (places // known(at.size)).to(tl.int64)
    part = (plane << level) + ((group + 1 << level) - 1) // known(at.groups)
    axes = at.axes + part[:, None] * 2 * plan.chunk + tl.arange(0, plan.chunk)[None, :]
    mean = tl.load(axes, rows.live[:, None], other=0.0)
    direction = tl.load(axes + plan.chunk, rows.live[:, None], other=0.0)
    height = tl.sum((gather(at.k, rows, 0, plan) - mean) * direction, 1)
    height = tl.where((tl.abs(height) < TAME) & (height != 0), height, 0.0)  # and no −0
    height = tl.where(rows.live, height, tl.where(rows.nodes >= 0, 2 * TAME, 4 * TAME))
    bits = height.to(tl.int32, bitcast=True)
    rising = bits ^ (bits >> 31 & 0x7FFFFFFF)
    tl.store(ranks + plane * length + places, (part << 32) + rising, places < length)


@step
def _scores(
    queries: tl.tensor, means: Features, log_sizes: Numbers, rows: Rows, start: tl.tensor,
    groups: tl.tensor, plan: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    numbers = (start + tl.arange(0, KEYS)).to(tl.int64)
    columns = Rows(rows.sample, rows.head, numbers, numbers < groups)
    sizes = tl.load(plane_of(log_sizes, rows) + numbers, columns.live, other=NOTHING)
    keys = tl.trans(gather(means, columns, 0, plan))
    return tl.dot(queries, keys, input_precision="tf32x3") + sizes[None, :]


@kernel("heads", "tiles", "cells", "groups")
def vote(
    q: Features, real: Numbers, table: tl.tensor, means: Features, log_sizes: Numbers,
    votes: tl.tensor, heads: tl.tensor, tiles: tl.tensor, cells: tl.tensor, groups: tl.tensor,
    scale: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """How much of each tile's attention each group's mean gets. A program takes a plane's tile."""
    number = tl.program_id(0).to(tl.int64)
    plane, seats = number // tiles, tl.arange(0, plan.rows)
    nodes = tl.load(table + number % tiles * cells + seats, seats < cells, other=-1)
    rows = Rows(plane // heads, plane % heads, nodes, nodes >= 0)
    live = tl.load(plane_of(real, rows) + nodes, rows.live, other=0) != 0
    queries = gather(q, Rows(rows.sample, rows.head, nodes, live), 0, plan) * scale
    peak, total = tl.full((plan.rows,), NOTHING, tl.float32), tl.full((plan.rows,), 0, tl.float32)
    base = total
    for start in range(0, groups, KEYS):
        scores = _scores(queries, means, log_sizes, rows, start, groups, plan)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(new_peak == NOTHING, 0.0, new_peak)
        total = total * tl.exp(peak - base) + tl.sum(tl.exp(scores - base[:, None]), 1)
        peak = new_peak
    share = tl.where(live & (total != 0), 1.0 / total, 0.0)
    for start in range(0, groups, KEYS):
        scores = _scores(queries, means, log_sizes, rows, start, groups, plan)
        sums = tl.sum(tl.exp(scores - base[:, None]) * share[:, None], 0)
        own = start + tl.arange(0, KEYS)
        tl.store(votes + number * groups + own, sums, own < groups)
