"""The softmax of a tile's scores with their bias, and its derivative."""

from typing import NamedTuple

from graphattn.backends.numba.job import FloatsAt, Strided, plane
from graphattn.backends.numba.matrix import Matrix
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
    splat,
    step,
    store,
    total,
    where,
)
from graphattn.backends.numba.tile_cells import Sizes


class Bias(NamedTuple):
    """`(heads, variants, updates, sensors)`. With no variants there is no bias."""

    variants: int
    values: Strided
    gradient: FloatsAt
    """Contiguous `(tasks, heads, variants, updates, lanes)`."""


@step
def normalise(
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
def unnormalise(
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
