"""From Top-k's marks to the weights of its edges, a strip at a time: symmetrise and calibrate.

A *mark* is `±sensors·softmax(q·k)`, positive where the update node picked the sensor. A pair's
*mirror* is the mark of the reverse pair.
"""

from typing import NamedTuple

from graphattn.core.backends.numba.blocks import Strip
from graphattn.core.backends.numba.job import FloatsAt
from graphattn.core.backends.numba.simd import (
    WIDTH,
    Floats,
    Vector,
    add_to,
    advance,
    counting_from,
    fma,
    load,
    maximum,
    present,
    splat,
    step,
    store,
    where,
)
from graphattn.core.forms.ranked import MIN_WEIGHT, SYMMETRIES

ASYMMETRIC, _UPPER, _ALL = (SYMMETRIES.index(name) for name in ("none", "upper", "all"))


class Weighing(NamedTuple):
    sensors: int
    symmetry: int
    shift: FloatsAt
    gain: FloatsAt
    """With `shift`, the calibration: null, or contiguous strips."""


@step
def _lead(own: Vector, mirror: Vector, symmetry: int, lane: int, place: int) -> Vector:
    """Positive where symmetrising keeps a pair's own mark, and negative where its mirror."""
    if symmetry == _ALL:
        return own - mirror
    return counting_from(lane - place // WIDTH) * (-1 if symmetry == _UPPER else 1)


@step
def _symmetrised(marks: Strip, mirrors: Strip, symmetry: int, lane: int, place: int) -> Vector:
    own = load(marks, place)
    if symmetry == ASYMMETRIC:
        return own
    mirror = load(mirrors, place)
    return where(_lead(own, mirror, symmetry, lane, place) < 0, mirror, own)


@step
def weigh(weights: Strip, marks: Strip, mirrors: Strip, w: Weighing, lane: int) -> None:
    """The weights of the strip at `lane`; 0 where there is no edge."""
    shift, gain = advance(w.shift, lane * w.sensors), advance(w.gain, lane * w.sensors)
    for place in range(0, w.sensors * WIDTH, WIDTH):
        mark = weight = _symmetrised(marks, mirrors, w.symmetry, lane, place)
        if present(w.shift):
            weight = (weight + load(shift, place)) * load(gain, place)
        # A NaN counts as an edge, so that it shows in the output.
        store(weights, place, where(mark <= 0, 0, maximum(weight, MIN_WEIGHT)))


@step
def weigh_backward(
    d_symmetrised: Strip,
    d_shift: Floats,
    d_gain: Floats,
    gradient: Strip,
    of_logarithm: int,
    weights: Strip,
    marks: Strip,
    mirrors: Strip,
    w: Weighing,
    lane: int,
) -> None:
    """From the `gradient` of the weights or of their logarithm, set one and add to two others."""
    for place in range(0, w.sensors * WIDTH, WIDTH):
        weight, d_weight = load(weights, place), load(gradient, place)
        d_weight = where(weight <= MIN_WEIGHT, 0, d_weight / weight if of_logarithm else d_weight)
        if present(w.shift):
            entry = lane * w.sensors + place
            shifted = _symmetrised(marks, mirrors, w.symmetry, lane, place) + load(w.shift, entry)
            add_to(d_gain, entry, d_weight * shifted)
            d_weight *= load(w.gain, entry)
            add_to(d_shift, entry, d_weight)
        store(d_symmetrised, place, d_weight)


@step
def marks_backward(
    d_scores: Strip,
    d_own: Strip,
    d_mirrors: Strip,
    marks: Strip,
    mirrors: Strip,
    w: Weighing,
    lane: int,
    allowed: int,
) -> None:
    """From the symmetrised marks' gradient, that of the logits of `allowed` sensors."""
    sums = splat(0)
    for place in range(0, w.sensors * WIDTH, WIDTH):
        own, gradient = load(marks, place), load(d_own, place)
        if w.symmetry != ASYMMETRIC:
            lead = _lead(own, load(mirrors, place), w.symmetry, lane, place)
            share = where(lead > 0, 1, where(lead < 0, 0, 0.5))
            gradient = (gradient + load(d_mirrors, place)) * share
        gradient = where(own > 0, gradient, 0)
        store(d_scores, place, gradient)
        sums = fma(gradient, own, sums)
    mean = sums / max(allowed, 1)
    for place in range(0, w.sensors * WIDTH, WIDTH):
        store(d_scores, place, abs(load(marks, place)) * (load(d_scores, place) - mean))
