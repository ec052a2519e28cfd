"""Images that are already in memory: Pillow's, arrays and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from graphattn.errors import InputError
from graphattn.vision.images.reading import as_shown

Picture = Image.Image | NDArray[Any] | Tensor


def as_array(picture: object) -> NDArray[Any]:
    """`(height, width, bands)`. Only Pillow's images can declare that a band is alpha."""
    if isinstance(picture, Image.Image):
        return np.atleast_3d(np.asarray(as_shown(picture)))
    values = picture
    if isinstance(picture, Tensor):
        values = (picture.float() if picture.is_floating_point() else picture).numpy(force=True)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "buif":
        kind = getattr(picture, "dtype", type(picture).__name__)
        raise InputError(f"an image is a PIL image, or an array or tensor of numbers, got {kind}")
    if values.ndim not in (2, 3) or not values.size:
        raise InputError(
            f"an image has a height, a width, and bands before or after them, got {values.shape}"
        )
    if values.ndim == 2:
        values = values[..., None]
    elif bands_come_first(values.shape, isinstance(picture, Tensor)):
        values = values.transpose(1, 2, 0)
    return finite(values, "an image")


def as_picture(pixels: NDArray[np.uint8]) -> Image.Image:
    """Bytes in one band or three, for Pillow."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def bands_come_first(shape: Sequence[int], tensor: bool = False) -> bool:
    """A tensor has its bands first and an array last, unless only the reverse makes sense."""
    first, middle, last = shape
    if tensor:
        return not last <= 4 < min(first, middle)
    if last in (1, 3):
        return False
    if first in (1, 3) or middle == last != first:
        return True
    if first == middle or last <= min(first, middle):
        return False
    if first <= 4:
        return True
    raise InputError(
        f"an array of shape {tuple(shape)} may have {first} bands or {last}; "
        "give each image as a tensor, with its bands first"
    )


def finite(values: NDArray[Any], what: str) -> NDArray[Any]:
    """`values` with truth as bytes, once they are known to be finite."""
    if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
        raise InputError(f"{what} must hold finite numbers, got {values.min()} to {values.max()}")
    return values * np.uint8(255) if values.dtype == bool else values
