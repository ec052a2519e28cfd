"""From `q` and `k` to Top-k's choice and its marks, and from the marks' gradient back.

The choice is made once and kept as a bit for each pair. The backward pass reads those bits and
never ranks again, so no difference in rounding between two kernels can change the graph.

A pair's mark is `count · softmax(q·k/√d)`, or 1 in a binary graph. The scratch holds its bits, with
the sign set unless the pair is picked. As integers, the larger of `Aᵢⱼ` and `Aⱼᵢ` is then the mark
of a mirrored edge, and negative where there is none.
"""

from typing import NamedTuple

import triton.language as tl

from graphattn.core.backends.triton.launch import Features, kernel, step
from graphattn.core.backends.triton.steps import NOTHING, base_of, exp, gather, known, mix, store
from graphattn.core.backends.triton.topk_steps import (
    COUNT,
    FACTOR,
    OWN,
    PEAK,
    SIDE,
    Layout,
    Plane,
    Run,
    Switch,
    block_of,
    is_on,
    load_pairs,
    note,
    of_nodes,
    own_share,
    plane_of,
    products,
    steps_over,
    store_pairs,
    with_padding,
)

_LOWEST, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
_ONE = tl.constexpr(0x3F800000)
_ROUNDS_BY_VALUE = tl.constexpr(20)


class Marking(NamedTuple):
    binary: Switch
    adds_loops: Switch
    counts_loops: Switch
    upper: Switch
    lower: Switch
    """Whether the picks of that triangle alone count."""


@step
def _ordered(x: tl.tensor) -> tl.tensor:
    """Integers above `_LOWEST` that sort as the floats `x` do, with −0 equal to 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _HIGHEST), bits)


@step
def _value(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, -key | _LOWEST, key).to(tl.float32, bitcast=True)


@kernel()
def score(
    q: Features,
    k: Features,
    layout: Layout,
    keys: tl.tensor,
    notes: tl.tensor,
    scale: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Fills the scratch `keys` with what to rank by, and notes each row's softmax."""
    plane = plane_of(layout, tl.program_id(1))
    rows = block_of(plane, plane.updates, tl.program_id(0), OWN)
    queries, leaders = gather(q, rows, 0, plan), plane.leaders
    peak, total = tl.full((OWN,), NOTHING, tl.float32), tl.full((OWN,), 0.0, tl.float32)
    count = tl.full((plan.walk,), 0.0, tl.float32)
    for index in range(steps_over(plane.sensors, plan.walk)):
        columns = block_of(plane, plane.sensors, index, plan.walk)
        update, sensor = rows.numbers[:, None], columns.numbers[None, :]
        scores = products(queries, q, rows, k, columns, plan.key_chunks, plan)
        ranks = rows.live[:, None] & (update >= leaders)
        candidate = columns.live[None, :] & (sensor >= leaders)
        ranked = tl.where(ranks & candidate, _ordered(scores), _LOWEST)
        store_pairs(keys + plane.in_scratch, plane, update, sensor, ranked, True)

        logits = tl.where(columns.live[None, :], scores, NOTHING)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = base_of(new_peak)
        raised = exp((logits - base[:, None]) * scale)
        peak, total = new_peak, total * exp((peak - base) * scale) + tl.sum(raised, 1)
        count += columns.live.to(tl.float32)
    sensors = tl.maximum(tl.sum(count, 0), 1.0)
    tl.store(note(notes, PEAK, plane, rows), peak, rows.inside)
    tl.store(note(notes, FACTOR, plane, rows), sensors / total, rows.inside)
    tl.store(note(notes, COUNT, plane, rows), sensors, rows.inside)


@step
def _keys(
    starts: tl.tensor, live: tl.tensor, part: tl.tensor, width: tl.tensor, columns: tl.constexpr
) -> tl.tensor:
    sensor = (tl.arange(0, columns) + part * columns)[None, :]
    return tl.load(starts[:, None] + sensor, live[:, None] & (sensor < width), other=_LOWEST)


@step
def _cut(
    starts: tl.tensor, live: tl.tensor, picks: tl.tensor, width: tl.tensor, columns: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """A threshold for each row, and how many of the keys that equal it are picked.

    It halves a range until exactly `picks` keys reach the middle, which takes a few rounds more
    than the logarithm of their number. Ties and far outliers are settled by halving the bits.
    """
    low, high = tl.full(live.shape, _HIGHEST, tl.int32), tl.full(live.shape, _LOWEST, tl.int32)
    candidates, above = tl.full(live.shape, 0, tl.int32), tl.full(live.shape, 0, tl.int32)
    parts = (width + (columns - 1)) // columns
    for part in range(parts):
        keys = _keys(starts, live, part, width, columns)
        low = tl.minimum(low, tl.min(tl.where(keys == _LOWEST, _HIGHEST, keys), 1))
        high = tl.maximum(high, tl.max(keys, 1))
        candidates += tl.sum((keys != _LOWEST).to(tl.int32), 1)
    high, rounds = tl.where(candidates <= picks, low, high), 0
    while tl.max((low < high).to(tl.int32), 0) != 0:
        by_value, by_bits = (
            _ordered(0.5 * _value(low) + 0.5 * _value(high)),
            (low >> 1) + (high >> 1),
        )
        middle = tl.where(rounds < _ROUNDS_BY_VALUE, by_value, by_bits)
        middle = tl.minimum(tl.maximum(middle, low), high - 1)
        count = tl.full(live.shape, 0, tl.int32)
        for part in range(parts):
            keys = _keys(starts, live, part, width, columns)
            count += tl.sum((keys > middle[:, None]).to(tl.int32), 1)
        searching = low < high
        low = tl.where(searching & (count >= picks), middle + 1, low)
        high = tl.where(searching & (count <= picks), tl.where(count < picks, middle, low), high)
        above = tl.where(searching & (count < picks), count, above)
        rounds += 1
    return low, picks - above


@kernel("planes", "picks")
def select(
    layout: Layout,
    keys: tl.tensor,
    chosen: tl.tensor,
    planes: tl.tensor,
    picks: tl.tensor,
    picks_of_samples: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Exactly `picks` largest keys of each row; on a tie the lower index wins.

    A program takes `rows` of all the launch's rows, and reads them `columns` at a time from the
    cache. `chosen` is `(planes, blocks of sensors, update nodes)` words.
    """
    updates, words = known(layout.updates.nodes), tl.cdiv(known(layout.sensors.nodes), SIDE)
    row = tl.program_id(0) * rows + tl.arange(0, rows)
    local, update = row // updates, row % updates
    live, plane, width = local < planes, known(layout.first) + local, words * SIDE
    starts = keys + (local * tl.cdiv(updates, SIDE) * SIDE + update).to(tl.int64) * width
    masked = is_on(layout.sensors.masked)
    own = tl.load(picks_of_samples + plane // known(layout.heads), live & masked, other=0)
    wanted = tl.where(masked, own.to(tl.int32), picks)
    threshold, spare = _cut(starts, live, tl.maximum(wanted, 1), width, columns)
    for part in range((width + (columns - 1)) // columns):
        block = _keys(starts, live, part, width, columns)
        tied = (block == threshold[:, None]).to(tl.int32)
        picked = (block > threshold[:, None]) | (tied != 0) & (tl.cumsum(tied, 1) <= spare[:, None])
        spare -= tl.sum(tied, 1)
        bits = picked.to(tl.int32) << (tl.arange(0, columns) % SIDE)[None, :]
        word = (tl.arange(0, columns // SIDE) + part * (columns // SIDE))[None, :]
        places = (plane.to(tl.int64)[:, None] * words + word) * updates + update[:, None]
        packed = tl.sum(tl.reshape(bits, (rows, columns // SIDE, SIDE)), 2)
        tl.store(chosen + places, packed, live[:, None] & (word < words))


@step
def _bits_before(sensor: tl.tensor, index: tl.tensor) -> tl.tensor:
    """In the word of that `index`, the bits of the sensors before `sensor`."""
    count = tl.maximum(sensor - index * SIDE, 0)
    return tl.where(count >= SIDE, -1, ~(-1 << tl.minimum(count, SIDE - 1)))


@step
def _heard(word: tl.tensor, plane: Plane, rows: Run, index: tl.tensor, rule: Marking) -> tl.tensor:
    """From each row's word of picks to one with the global tokens and the `rule` applied."""
    before, through = _bits_before(rows.numbers, index), _bits_before(rows.numbers + 1, index)
    word |= tl.where(rows.numbers < plane.leaders, -1, _bits_before(plane.leaders, index))
    word |= tl.where(is_on(rule.adds_loops), before ^ through, 0)
    word &= tl.where(is_on(rule.counts_loops), -1, ~(before ^ through))
    word &= tl.where(is_on(rule.upper), ~before, -1)
    return word & tl.where(is_on(rule.lower), through, -1)


@kernel()
def mark(
    q: Features,
    k: Features,
    layout: Layout,
    marks: tl.tensor,
    notes: tl.tensor,
    scale: tl.tensor,
    chosen: tl.tensor,
    rule: Marking,
    plan: tl.constexpr,
) -> None:
    """Fills the scratch `marks`. The scale comes after the peak is off, which keeps that exact."""
    plane = plane_of(layout, tl.program_id(1))
    rows = block_of(plane, plane.updates, tl.program_id(0), OWN)
    queries, words = gather(q, rows, 0, plan), steps_over(plane.sensors, SIDE)
    peak = tl.load(note(notes, PEAK, plane, rows), rows.live, other=0.0)
    factor = tl.load(note(notes, FACTOR, plane, rows), rows.live, other=0.0)
    for index in range(steps_over(plane.sensors, plan.walk)):
        columns = block_of(plane, plane.sensors, index, plan.walk)
        update, sensor = rows.numbers[:, None], columns.numbers[None, :]
        sizes = tl.full((OWN, plan.walk), 1.0, tl.float32)
        if not is_on(rule.binary):
            scores = products(queries, q, rows, k, columns, plan.key_chunks, plan)
            below = tl.minimum(scores - peak[:, None], 0.0)  # a NaN still arrives, in the factor
            sizes = exp(below * scale) * factor[:, None]
        which = index // (SIDE // plan.walk)
        places = of_nodes(chosen, plane.number * words + which, plane.updates, rows)
        word = _heard(tl.load(places, rows.inside, other=0), plane, rows, which, rule)
        sign = (~word[:, None] << (~sensor & (SIDE - 1))) & _LOWEST
        bits = sizes.to(tl.int32, bitcast=True) & _HIGHEST | sign
        bits = tl.where(rows.live[:, None] & columns.live[None, :], bits, _LOWEST)
        store_pairs(marks + plane.in_scratch, plane, update, sensor, bits, True)


@kernel()
def scores_backward(
    q: Features,
    k: Features,
    layout: Layout,
    mirrored: tl.tensor,
    marks: tl.tensor,
    d_marks: tl.tensor,
    mean_d_marks: tl.tensor,
    dq: Features,
    dk: Features,
    scale: tl.tensor,
    of_marks: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """From the edges' marks back to `q` and `k`; unless `of_marks`, from `q·k` itself.

    A score moves its own mark, and through the softmax's total its whole row. A program has a
    block both as update nodes and as sensors, since the two need the same blocks of pairs.
    """
    plane = plane_of(layout, tl.program_id(1))
    index, chunk = tl.program_id(0), tl.program_id(2)
    mirrors, marked = is_on(mirrored), is_on(of_marks)
    hearing = block_of(plane, plane.updates, index, OWN)
    heard = block_of(plane, plane.sensors, index, OWN)
    marks, d_marks = marks + plane.in_scratch, d_marks + plane.in_scratch
    own_means = of_nodes(mean_d_marks, tl.program_id(1), plane.updates, hearing)
    own_mean = tl.load(own_means, hearing.inside & marked, other=0.0)
    d_queries = tl.full((OWN, plan.chunk), 0.0, tl.float32)
    d_keys = tl.full((OWN, plan.chunk), 0.0, tl.float32)
    as_updates = steps_over(plane.sensors, plan.walk) * (index * OWN < plane.updates.count)
    as_sensors = steps_over(plane.updates, plan.walk) * (index * OWN < plane.sensors.count)
    for other in range(tl.maximum(as_updates, as_sensors)):
        sensors = block_of(plane, plane.sensors, other, plan.walk)
        updates = block_of(plane, plane.updates, other, plan.walk)
        here, there = hearing.numbers[:, None], sensors.numbers[None, :]
        own = load_pairs(marks, plane, here, there, marked, _ONE)
        mirror = load_pairs(marks, plane, there, here, marked, _ONE)
        d_own = load_pairs(d_marks, plane, here, there, True, 0.0)
        d_mirror = load_pairs(d_marks, plane, there, here, True, 0.0)
        d_both = d_own + d_mirror
        d_own = tl.where(mirrors, d_both * own_share(own, mirror), d_own)
        d_mirror = tl.where(mirrors, d_both - d_own, d_mirror)

        places = of_nodes(mean_d_marks, tl.program_id(1), plane.updates, updates)
        mirror_mean = tl.load(places, updates.inside & marked, other=0.0)
        d_own_scores = tl.abs(own.to(tl.float32, bitcast=True)) * (d_own - own_mean[:, None])
        d_queries += mix(d_own_scores, k, sensors, chunk, plan)
        sizes = tl.abs(mirror.to(tl.float32, bitcast=True))
        d_keys += mix(sizes * (d_mirror - mirror_mean[None, :]), q, updates, chunk, plan)
    store(dq, with_padding(hearing), chunk, d_queries * scale, plan)
    store(dk, with_padding(heard), chunk, d_keys * scale, plan)
