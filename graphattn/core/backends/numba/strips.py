"""The steps between a strip's scores and its attention, which the block and Top-k kernels share.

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
    any_lane,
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
def softmax(
    scores: Strip, sensors: int, offsets: Strip, peak: Vector, total: Vector
) -> tuple[Vector, Vector, Vector]:
    """These keys' part of a running softmax of `scores + offsets`.

    `peak` is the largest logit of earlier keys, and `total` the sum of their exponentials less
    that. It returns the two with these keys, and the share that is left for the earlier ones.
    """
    earlier_peak, peak = peak, maximum(peak, _logits(scores, sensors, offsets))
    base, sums = where(peak == -math.inf, 0, peak), splat(0)
    earlier = total * _raised(earlier_peak - base) if any_lane(total > 0) else total
    for place in range(0, sensors * WIDTH, WIDTH):
        raised = _raised(load(scores, place) - base)
        store(scores, place, raised)
        sums += raised
    total = earlier + sums
    share = where(total == 0, 0, 1 / total)
    rescale(scores, sensors, share)
    return peak, total, earlier * share


@step
def softmax_and_backward(scores: Strip, sensors: int, offsets: Strip, gradient: Strip) -> None:
    """`softmax` over all the keys, and `softmax_backward`, in fewer passes."""
    peak, total, mean = _logits(scores, sensors, offsets), splat(0), splat(0)
    base = where(peak == -math.inf, 0, peak)
    for place in range(0, sensors * WIDTH, WIDTH):
        raised = _raised(load(scores, place) - base)
        store(scores, place, raised)
        total, mean = total + raised, fma(raised, load(gradient, place), mean)
    share = where(total == 0, 0, 1 / total)
    mean *= share
    for place in range(0, sensors * WIDTH, WIDTH):
        alpha = load(scores, place) * share
        store(scores, place, alpha)
        store(gradient, place, alpha * (load(gradient, place) - mean))


@step
def _logits(scores: Strip, sensors: int, offsets: Strip) -> Vector:
    """Add the offsets, and return the largest logit."""
    peak = splat(-math.inf)
    for place in range(0, sensors * WIDTH, WIDTH):
        logit = _logit(scores, offsets, place)
        store(scores, place, logit)
        peak = maximum(peak, logit)
    return peak


@step
def softmax_again(
    scores: Strip, sensors: int, offsets: Strip, peak: Vector, total: Vector, gradient: Strip
) -> Vector:
    """The weights, from what `softmax` last returned. It returns `weighted_mean` of `gradient`."""
    base, share = where(total == 0, math.inf, peak), where(total == 0, 0, 1 / total)
    mean = splat(0)
    for place in range(0, sensors * WIDTH, WIDTH):
        alpha = _raised(_logit(scores, offsets, place) - base) * share
        store(scores, place, alpha)
        mean = fma(alpha, load(gradient, place), mean)
    return mean


@step
def _logit(scores: Strip, offsets: Strip, place: int) -> Vector:
    """An offset of −∞ removes a pair, whatever its score."""
    offset = load(offsets, place)
    return where(offset == -math.inf, offset, load(scores, place) + offset)


@step
def _raised(power: Vector) -> Vector:
    return where(power < LOWEST_POWER, 0, exp(power))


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
def weighted_mean(gradient: Strip, sensors: int, alpha: Strip) -> Vector:
    mean = splat(0)
    for place in range(0, sensors * WIDTH, WIDTH):
        mean = fma(load(alpha, place), load(gradient, place), mean)
    return mean


@step
def softmax_backward(gradient: Strip, sensors: int, alpha: Strip, mean: Vector) -> None:
    """Turn the gradient of the attention into that of its logits, given its mean over all keys."""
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
