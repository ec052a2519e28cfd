"""The geometry of attention: shapes, kernels, patterns and a gallery. Needs no torch."""

from graphattn.patterns.gallery import (
    causal,
    cross,
    dilated_neighbourhood,
    disc,
    halo,
    hexagon,
    neighbourhood,
    neighbourhood_1d,
    octagon,
    shifted_window,
    square,
    video,
    window,
)
from graphattn.patterns.kernel import Kernel
from graphattn.patterns.pattern import Pattern
from graphattn.patterns.shape import Shape

__all__ = [
    "Kernel",
    "Pattern",
    "Shape",
    "causal",
    "cross",
    "dilated_neighbourhood",
    "disc",
    "halo",
    "hexagon",
    "neighbourhood",
    "neighbourhood_1d",
    "octagon",
    "shifted_window",
    "square",
    "video",
    "window",
]
