"""From marks to GAT's attention, a row at a time: symmetrise, calibrate, normalise; and back."""

import math
from typing import NamedTuple

from graphattn.backends.call import NEGATIVE_SLOPE
from graphattn.backends.numba.job import FloatsAt
from graphattn.backends.numba.matrix import Matrix
from graphattn.backends.numba.simd import (
    LOWEST_POWER,
    WIDTH,
    Floats,
    Vector,
    add_to,
    advance,
    counting_from,
    exp,
    fma,
    largest,
    load,
    maximum,
    splat,
    step,
    store,
    total,
    where,
)
from graphattn.forms.ranked import MIN_WEIGHT, SYMMETRIES

_NONE, _UPPER, _ALL = (SYMMETRIES.index(name) for name in ("none", "upper", "all"))


class Setup(NamedTuple):
    planes: int
    heads: int
    nodes: int
    lanes: int
    """The nodes, rounded up to whole vectors."""
    key_dim: int
    value_dim: int
    picks: int
    symmetry: int
    self_loops: int
    binary: int
    scale: float


class Calibration(NamedTuple):
    """Tables of `nodes × lanes`, read only if `present`."""

    present: int
    shift: FloatsAt
    gain: FloatsAt
    gradients: FloatsAt
    """`(tasks, 2, nodes, lanes)`."""


@step
def _lead(own: Vector, mirror: Vector, symmetry: int, node: int, lane: int) -> Vector:
    """Positive where symmetrising keeps `own`, `A[i, j]`; negative where `mirror`, `A[j, i]`."""
    if symmetry == _ALL:
        return own - mirror
    if symmetry == _NONE:
        return splat(1)
    return counting_from(lane - node) * (1 if symmetry == _UPPER else -1)


@step
def _symmetrised(picks: Floats, mirrors: Floats, symmetry: int, node: int, lane: int) -> Vector:
    own, mirror = load(picks, lane), load(mirrors, lane)
    return where(_lead(own, mirror, symmetry, node, lane) < 0, mirror, own)


@step
def _leaky(x: Vector) -> Vector:
    return maximum(x, x * NEGATIVE_SLOPE)


@step
def attend(
    alpha: Matrix,
    weights: Matrix,
    picks: Matrix,
    marks: Matrix,
    s: Setup,
    calibration: Calibration,
    terms: Floats,
    start: int,
    count: int,
) -> None:
    """For `count` update nodes: the calibrated edge weights (0 if no edge), and GAT's attention."""
    sensor_terms = advance(terms, s.lanes)
    for row in range(count):
        node, line, own_weights = start + row, alpha[row], weights[row]
        own, mirrors, peaks = picks[row], marks[node], splat(-math.inf)
        for lane in range(0, s.lanes, WIDTH):
            attention = weight = _symmetrised(own, mirrors, s.symmetry, node, lane)
            if calibration.present:
                place = node * s.lanes + lane
                weight = (weight + load(calibration.shift, place)) * load(calibration.gain, place)
            no_edge = attention <= 0  # a NaN counts as an edge, so that it shows in the output
            store(own_weights, lane, where(no_edge, 0, maximum(weight, MIN_WEIGHT)))
            peaks = maximum(peaks, where(no_edge, -math.inf, load(sensor_terms, lane)))
        update_term = splat(terms[node])
        peak, sums = _leaky(update_term + largest(peaks)), splat(0)
        for lane in range(0, s.lanes, WIDTH):
            weight = load(own_weights, lane)
            power = _leaky(update_term + load(sensor_terms, lane)) - peak
            raised = where((weight == 0) | (power < LOWEST_POWER), 0, weight * exp(power))
            store(line, lane, raised)
            sums += raised
        inverse = 1 / maximum(total(sums), MIN_WEIGHT / 2)  # the peak alone adds its weight
        for lane in range(0, s.lanes, WIDTH):
            store(line, lane, load(line, lane) * inverse)


@step
def unattend(
    gradient: Floats, alpha: Floats, lanes: int, terms: Floats, d_terms: Floats, node: int
) -> None:
    """Turn one row's gradient of `α` into that of its logits, and sum those of GAT's terms."""
    sums = splat(0)
    for lane in range(0, lanes, WIDTH):
        sums = fma(load(alpha, lane), load(gradient, lane), sums)
    mean, update_term, sums = total(sums), terms[node], splat(0)
    for lane in range(0, lanes, WIDTH):
        d_logit = load(alpha, lane) * (load(gradient, lane) - mean)
        store(gradient, lane, d_logit)
        positive = load(terms, lanes + lane) + update_term > 0
        d_term = where(positive, d_logit, d_logit * NEGATIVE_SLOPE)
        add_to(d_terms, lanes + lane, d_term)
        sums += d_term
    d_terms[node] = total(sums)


@step
def unweigh(
    out: Floats,
    d_logits: Floats,
    weights: Floats,
    picks: Floats,
    mirrors: Floats,
    s: Setup,
    calibration: Calibration,
    d_tables: Floats,
    node: int,
) -> None:
    """From one row's gradient of `log w`, those of the symmetrised attention and of the tables."""
    for lane in range(0, s.lanes, WIDTH):
        weight = load(weights, lane)
        gradient = where(weight <= MIN_WEIGHT, 0, load(d_logits, lane) / weight)
        if calibration.present:
            place = node * s.lanes + lane
            shifted = _symmetrised(picks, mirrors, s.symmetry, node, lane)
            shifted += load(calibration.shift, place)
            add_to(d_tables, s.nodes * s.lanes + place, gradient * shifted)
            gradient *= load(calibration.gain, place)
            add_to(d_tables, place, gradient)
        store(out, lane, gradient)


@step
def unselect(
    line: Floats, d_own: Floats, picks: Floats, mirrors: Floats, s: Setup, node: int
) -> None:
    """Turn `line`, the gradient of `A[:, i]` after symmetrising, into that of the scores of `i`."""
    sums = splat(0)
    for lane in range(0, s.lanes, WIDTH):
        own, gradient = load(picks, lane), load(d_own, lane)
        if s.symmetry != _NONE:
            lead = _lead(own, load(mirrors, lane), s.symmetry, node, lane)
            gradient = (gradient + load(line, lane)) * where(lead > 0, 1, where(lead < 0, 0, 0.5))
        gradient = where(own > 0, gradient, 0)
        store(line, lane, gradient)
        sums = fma(gradient, own, sums)
    mean = splat(total(sums)) / s.nodes
    for lane in range(0, s.lanes, WIDTH):
        store(line, lane, abs(load(picks, lane)) * s.scale * (load(line, lane) - mean))
