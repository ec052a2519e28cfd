"""The steps between a strip's scores and its attention, which the tile and Top-k kernels share.

Each works in place on `sensors` vectors. What belongs to a sensor, such as its additive term, comes
as a strip too, and what belongs to an update node as one vector.
"""

import math

from graphattn.core.backends.call import NEGATIVE_SLOPE
from graphattn.core.backends.numba.blocks import Strip
from graphattn.core.backends.numba.simd import (
    LOWEST_POWER,
    WIDTH,
    Vector,
    add_to,
    exp,
    fma,
    load,
    maximum,
    pair_survives,
    splat,
    step,
    store,
    where,
)


@step
def additive(scores: Strip, sensors: int, update_terms: Vector, sensor_terms: Strip) -> None:
    for place in range(0, sensors * WIDTH, WIDTH):
        both = update_terms + load(sensor_terms, place)
        store(scores, place, maximum(both, both * NEGATIVE_SLOPE))


@step
def additive_backward(
    d_scores: Strip, sensors: int, update_terms: Vector, sensor_terms: Strip, d_sensor_terms: Strip
) -> Vector:
    """Add to the gradient of the sensors' terms, and return that of the update nodes'."""
    d_update_terms = splat(0)
    for place in range(0, sensors * WIDTH, WIDTH):
        d_score = load(d_scores, place)
        positive = update_terms + load(sensor_terms, place) > 0
        d_both = where(positive, d_score, d_score * NEGATIVE_SLOPE)
        add_to(d_sensor_terms, place, d_both)
        d_update_terms += d_both
    return d_update_terms


@step
def softmax(scores: Strip, sensors: int, offsets: Strip) -> None:
    """The softmax of `scores + offsets`. An offset of −∞ removes a pair, whatever its score."""
    peak, sums = splat(-math.inf), splat(0)
    for place in range(0, sensors * WIDTH, WIDTH):
        offset = load(offsets, place)
        logit = where(offset == -math.inf, offset, load(scores, place) + offset)
        store(scores, place, logit)
        peak = maximum(peak, logit)
    peak = where(peak == -math.inf, 0, peak)
    for place in range(0, sensors * WIDTH, WIDTH):
        power = load(scores, place) - peak
        raised = where(power < LOWEST_POWER, 0, exp(power))
        store(scores, place, raised)
        sums += raised
    rescale(scores, sensors, where(sums == 0, 0, 1 / sums))


@step
def weighted_softmax(scores: Strip, sensors: int, weights: Strip) -> None:
    """The softmax of `scores + log(weights)`, for weights of moderate size or 0."""
    peak, sums = splat(-math.inf), splat(0)
    for place in range(0, sensors * WIDTH, WIDTH):
        peak = maximum(peak, where(load(weights, place) == 0, -math.inf, load(scores, place)))
    peak = where(peak == -math.inf, 0, peak)
    for place in range(0, sensors * WIDTH, WIDTH):
        weight, power = load(weights, place), load(scores, place) - peak
        raised = where((weight == 0) | (power < LOWEST_POWER), 0, weight * exp(power))
        store(scores, place, raised)
        sums += raised
    rescale(scores, sensors, where(sums == 0, 0, 1 / sums))


@step
def rescale(strip: Strip, sensors: int, factor: Vector) -> None:
    for place in range(0, sensors * WIDTH, WIDTH):
        store(strip, place, load(strip, place) * factor)


@step
def softmax_backward(gradient: Strip, sensors: int, alpha: Strip) -> None:
    """Turn the gradient of the attention into that of its logits."""
    mean = splat(0)
    for place in range(0, sensors * WIDTH, WIDTH):
        mean = fma(load(alpha, place), load(gradient, place), mean)
    for place in range(0, sensors * WIDTH, WIDTH):
        store(gradient, place, load(alpha, place) * (load(gradient, place) - mean))


@step
def drop(
    alpha: Strip, sensors: int, update_keys: Vector, sensor_keys: Strip, threshold: int, gain: float
) -> None:
    """Dropout, which is its own derivative."""
    for place in range(0, sensors * WIDTH, WIDTH):
        kept = pair_survives(update_keys, load(sensor_keys, place), threshold)
        store(alpha, place, where(kept, load(alpha, place) * gain, 0))


@step
def mark_heard(weights: Strip, sensors: int, offsets: Strip) -> None:
    """The weights of a plain sum: 1, or 0 where the offset is −∞."""
    for place in range(0, sensors * WIDTH, WIDTH):
        store(weights, place, where(load(offsets, place) == -math.inf, 0, 1))
