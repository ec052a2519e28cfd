"""Which values are black and white, where a model has stored that for images that are not bytes."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

OVERSHOOT = 0.3  # of a scale; resizing a sharp edge bicubically can come close
_VALUES_AT_A_TIME = 2**18


class Scale(NamedTuple):
    """Each is a number, or one for each channel."""

    black: Any
    white: Any

    def __str__(self) -> str:
        return f"{np.min(self.black):g} to {np.max(self.white):g}"

    def holds(self, values: NDArray[Any]) -> bool:
        """Whether the values overshoot by no more than resizing makes them."""
        black, white = np.min(self.black), np.max(self.white)
        margin = OVERSHOOT * (white - black)
        return bool(black - margin <= values.min() and values.max() <= white + margin)


UNIT, BYTE, SIXTEEN_BITS = Scale(0, 1), Scale(0, 255), Scale(0, 65535)


class Scales(NamedTuple):
    """Integers and floats on a scale are read as bytes. Without one, they keep their precision."""

    integer: Scale | None = None
    floating: Scale | None = None

    @classmethod
    def from_data(cls, stored: Any) -> Self:
        """From the nested lists that JSON makes of it."""
        return cls(*(None if scale is None else Scale(*scale) for scale in stored))

    def of(self, values: NDArray[Any]) -> Scale | None:
        if values.dtype.kind == "f":
            return self.floating
        if self.integer == SIXTEEN_BITS and values.dtype != np.uint16 and values.max() <= 255:
            return None  # that scale is also stored by models that never saw such images
        return self.integer


UNRECORDED = Scales(SIXTEEN_BITS, UNIT)  # of the first models, which store none


def to_bytes(values: NDArray[Any], scale: Scale) -> NDArray[np.uint8]:
    """Values on `scale` as 0 to 255. It makes no copy of the input."""
    black, white = np.array(scale)
    factor = np.float32(255 / (white - black))
    result = np.empty(values.shape, np.uint8)
    for part in _parts(values):
        result[part] = np.rint(values[part] * factor - np.float32(black) * factor).clip(0, 255)
    return result


def byte_scale(values: NDArray[Any]) -> Scale | None:
    """The scale on which every value is one of the 256 of a byte, as in `pixels / 255`, if any."""
    for scale in (UNIT, BYTE):
        levels = (values[part] * (255 / scale.white) for part in _parts(values))
        if all(abs(level - np.rint(level).clip(0, 255)).max() < 1e-4 for level in levels):
            return scale if values.max() > scale.white / 510 else None
    return None


def _parts(values: NDArray[Any]) -> list[slice]:
    step = max(1, _VALUES_AT_A_TIME // values[0].size)
    return [slice(start, start + step) for start in range(0, len(values), step)]
