"""Which values are black and white, in pixels that are not bytes."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from graphattn.errors import InputError

OVERSHOOT = 0.3  # of a scale; resizing a sharp edge bicubically can come close
_DEEP_WHITES = (1023, 4095, 16383, 65535)
_DIMMEST = 8  # floats above 1 that never pass this are standardised, not a dark 0 to 255
_VALUES_AT_A_TIME = 2**18


class Scale(NamedTuple):
    black: int
    white: int

    def __str__(self) -> str:
        return f"{self.black} to {self.white}"

    def holds(self, low: float, high: float) -> bool:
        """Whether such values overshoot by little enough to be clipped."""
        margin = OVERSHOOT * (self.white - self.black)
        return self.black - margin <= low <= high <= self.white + margin


class Scales(NamedTuple):
    """The scale of deep integer images and of floating-point ones. None leaves it to each image."""

    integer: Scale | None = None
    floating: Scale | None = None

    @classmethod
    def from_data(cls, stored: Any) -> Self:
        """From the nested lists that JSON makes of it."""
        return cls(*(None if scale is None else Scale(*scale) for scale in stored))


FULL_RANGE = Scales(integer=Scale(0, 65535))  # of the models that store no scales


def find_scale(low: float, high: float, kind: str, what: str = "the pixels") -> Scale:
    """The narrowest usual scale for values of a NumPy `kind` that run from `low` to `high`."""
    slack = kind not in "bu"  # unsigned values have been clipped already
    if kind == "f":
        for scale in (Scale(0, 1), Scale(-1, 1)):
            if scale.holds(low, high):
                return scale
    if slack and high > 127 and Scale(0, 255).holds(low, high):
        return Scale(0, 255)
    if low >= 0 and (kind != "f" or high > _DIMMEST):
        for white in (1, 255, *_DEEP_WHITES):
            if high <= white:
                return Scale(0, white)
    raise InputError(
        f"{what} must run from 0 or -1 to 1, or from 0 to 255 or to 16 bits at most, "
        f"not yet normalised; got {low:g} to {high:g}"
    )


def to_bytes(values: NDArray[Any], scale: Scale | None = None) -> NDArray[np.uint8]:
    """Values on `scale`, or else on their own, as 0 to 255. It makes no copy of the input."""
    if scale is None:
        if values.dtype == np.uint8:
            return values
        scale = find_scale(float(values.min()), float(values.max()), values.dtype.kind)
    factor = np.float32(255 / (scale.white - scale.black))
    result = np.empty(values.shape, np.uint8)
    step = max(1, _VALUES_AT_A_TIME // values[0].size)
    for start in range(0, len(values), step):
        scaled = values[start : start + step] * factor - scale.black * factor
        result[start : start + step] = np.rint(scaled).clip(0, 255)
    return result


def announce(what: str, low: float, high: float, scale: Scale) -> str:
    """The note that tells the user of a scale."""
    clipped = "; the rest is clipped" if low < scale.black or high > scale.white else ""
    return f"{what} run from {low:.5g} to {high:.5g}: read as {scale}, black to white{clipped}."
