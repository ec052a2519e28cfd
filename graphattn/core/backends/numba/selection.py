"""Top-k without sorting: a search for each update node's threshold, a strip at a time."""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from graphattn.core.backends.numba.blocks import Strip
from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.simd import (
    BITS,
    FLOATS,
    LANES,
    VECTOR,
    WIDTH,
    Vector,
    any_lane,
    emit_load,
    exp,
    instruction,
    load,
    maximum,
    minimum,
    splat,
    step,
    store,
    where,
)

_GUESSES = 8
"""For so many rounds the search interpolates between its counts; then it bisects."""


class Cut(NamedTuple):
    """All that the backward pass needs to know of a strip's selection."""

    threshold: Vector
    ties: Vector
    peak: Vector
    factor: Vector


@step
def confine(scores: Strip, sensors: int, offsets: Strip) -> tuple[Vector, Vector]:
    """Set the scores of absent sensors to −∞, and return the range of the others."""
    low, high = splat(math.inf), splat(-math.inf)
    for place in range(0, sensors * WIDTH, WIDTH):
        if offsets[place]:
            store(scores, place, splat(-math.inf))
        else:
            score = load(scores, place)
            low, high = minimum(low, score), maximum(high, score)
    return low, high


@step
def find_threshold(
    scores: Strip, sensors: int, candidates: int, picks: int, low: Vector, high: Vector
) -> tuple[Vector, Vector]:
    """The threshold, and how many scores equal to it are picked beside those above it; ∞ for all.

    Throughout, at least `picks` scores reach `low` and fewer reach `high`. A lane is done when
    exactly `picks` reach `low`, or when no float lies between the two, which means a tie.
    """
    high = where(low < high, high + abs(high) * 1e-6 + 1e-30, low)
    reach_low, reach_high = splat(candidates), splat(0)
    rounds = 0
    while True:
        middle = 0.5 * low + 0.5 * high
        searching = (reach_low > picks) & (low < middle) & (middle < high)
        if not any_lane(searching):
            return low, where(reach_low > picks, picks - reach_high, math.inf)
        if rounds < _GUESSES:
            share = (reach_low - picks + 0.5) / (reach_low - reach_high + 1)
            guess = low + (high - low) * share
            middle = where((low < guess) & (guess < high), guess, middle)
        reach = _count_reaching(scores, sensors, middle)
        enough, too_few = searching & (reach >= picks), searching & (reach < picks)
        low, reach_low = where(enough, middle, low), where(enough, reach, reach_low)
        high, reach_high = where(too_few, middle, high), where(too_few, reach, reach_high)
        rounds += 1


@instruction(VECTOR, FLOATS, types.int64, VECTOR)
def _count_reaching(b: Any, scores: Any, sensors: Any, level: Any) -> Any:
    """It counts in integers, whose sums take one cycle."""
    count = cgutils.alloca_once_value(b, ir.Constant(BITS, None))
    with cgutils.for_range(b, sensors) as loop:
        score = emit_load(b, scores, b.mul(loop.index, sensors.type(WIDTH)))
        b.store(b.sub(b.load(count), b.sext(b.fcmp_ordered(">=", score, level), BITS)), count)
    return b.sitofp(b.load(count), LANES)


@step
def mark_picks(
    scores: Strip, offsets: Strip, sensors: int, leaders: int, cut: Cut, scale: float, binary: int
) -> Vector:
    """Replace each score by `cut.factor` times its exponential, or by 1 if `binary`; negated
    unless it is picked. The first `leaders` are always picked, and absent ones become 0.

    Returns the sum before negating.
    """
    sums, ties, counting = splat(0), cut.ties, any_lane(cut.ties < math.inf)
    for place in range(0, sensors * WIDTH, WIDTH):
        if offsets[place]:
            store(scores, place, splat(0))
            continue
        score = load(scores, place)
        mark = splat(1) if binary else exp((score - cut.peak) * scale) * cut.factor
        sums += mark
        if place >= leaders * WIDTH:
            mark = where(score >= cut.threshold, mark, -mark)
            if counting:
                tied = score == cut.threshold
                mark, ties = where(tied & (ties <= 0), -mark, mark), where(tied, ties - 1, ties)
        store(scores, place, mark)
    return sums
