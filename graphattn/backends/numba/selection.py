"""Top-k without sorting: a search for each row's threshold, `WIDTH` rows at a time.

The scores lie transposed, a sensor a row, so each lane of a vector belongs to another update node
and nothing crosses lanes. A *strip* is `WIDTH` columns of that matrix.
"""

import math

from graphattn.backends.numba.simd import (
    WIDTH,
    Floats,
    Vector,
    advance,
    any_lane,
    exp,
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


@step
def score_range(strip: Floats, stride: int, nodes: int) -> tuple[Vector, Vector]:
    low = high = load(strip, 0)
    for row in range(1, nodes):
        score = load(strip, row * stride)
        low, high = minimum(low, score), maximum(high, score)
    return low, high


@step
def find_threshold(
    strip: Floats, stride: int, nodes: int, picks: int, low: Vector, high: Vector
) -> tuple[Vector, Vector]:
    """The threshold, and how many scores equal to it are picked beside those above it.

    Throughout, at least `picks` scores reach `low` and fewer reach `high`. A lane is done when
    exactly `picks` reach `low`, or when no float lies between the two, which means a tie.
    """
    for row in range(nodes, nodes + -nodes % 4):
        store(strip, row * stride, splat(-math.inf))
    high = where(low < high, high + abs(high) * 1e-6 + 1e-30, low)
    reach_low, reach_high = splat(nodes), splat(0)
    rounds = 0
    while True:
        middle = 0.5 * low + 0.5 * high
        searching = (reach_low > picks) & (low < middle) & (middle < high)
        if not any_lane(searching):
            return low, where(reach_low > picks, picks - reach_high, picks)
        if rounds < _GUESSES:
            share = (reach_low - picks + 0.5) / (reach_low - reach_high + 1)
            guess = low + (high - low) * share
            middle = where((low < guess) & (guess < high), guess, middle)
        reach = _count_reaching(strip, stride, nodes, middle)
        enough, too_few = searching & (reach >= picks), searching & (reach < picks)
        low, reach_low = where(enough, middle, low), where(enough, reach, reach_low)
        high, reach_high = where(too_few, middle, high), where(too_few, reach, reach_high)
        rounds += 1


@step
def _count_reaching(strip: Floats, stride: int, nodes: int, level: Vector) -> Vector:
    count = splat(0)
    for row in range(0, nodes, 4):
        four = advance(strip, row * stride)
        part = where(load(four, 0) >= level, 1, 0)  # a sum of its own, so that the CPU runs ahead
        for other in range(1, 4):
            part = where(load(four, other * stride) >= level, part + 1, part)
        count += part
    return count


@step
def mark_picks(
    strip: Floats,
    stride: int,
    nodes: int,
    threshold: Vector,
    ties: Vector,
    peak: Vector,
    scale: float,
    binary: int,
) -> None:
    """Replace each score by `nodes·softmax`, or by 1 if `binary`; negated unless picked."""
    sums = splat(0)
    for row in range(nodes):
        score = load(strip, row * stride)
        tied = score == threshold
        picked = (score > threshold) | (tied & (ties > 0))
        ties = where(tied, ties - 1, ties)
        raised = splat(1) if binary else exp((score - peak) * scale)
        sums += raised
        store(strip, row * stride, where(picked, raised, -raised))
    if not binary:
        factor = nodes / sums
        for row in range(nodes):
            store(strip, row * stride, load(strip, row * stride) * factor)
    for row in range(nodes, nodes + -nodes % WIDTH):
        store(strip, row * stride, splat(0))
