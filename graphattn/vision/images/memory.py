"""Images that are already in memory: Pillow's, arrays and tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from graphattn.errors import InputError
from graphattn.vision.images.reading import as_shown, is_deep
from graphattn.vision.images.scale import FULL_RANGE, Scales, to_bytes

Picture = Image.Image | NDArray[Any] | Tensor


def as_array(picture: object) -> NDArray[Any]:
    """`(height, width, channels)`. In doubt a tensor has its channels first, and an array last."""
    if isinstance(picture, Image.Image):
        return np.atleast_3d(np.asarray(picture if is_deep(picture) else as_shown(picture)))
    values, first = picture, isinstance(picture, Tensor)
    if isinstance(picture, Tensor):
        values = (picture.float() if picture.is_floating_point() else picture).numpy(force=True)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "buif":
        kind = getattr(picture, "dtype", type(picture).__name__)
        raise InputError(f"an image is a PIL image, or an array or tensor of numbers, got {kind}")
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and len(values) <= 4 and (first or values.shape[2] > 4):
        values = values.transpose(1, 2, 0)
    if values.ndim != 3 or not values.size or values.shape[2] > 4:
        raise InputError(
            "an image has a height, a width, and up to 4 channels before or after them, "
            f"got shape {tuple(np.shape(picture))}"  # type: ignore[call-overload]
        )
    return values


def as_image(picture: object, scales: Scales) -> Image.Image:
    """As a viewer shows it. Values that `scales` does not cover are read by their own range."""
    values = as_array(picture)
    scale = scales.floating if values.dtype.kind == "f" else scales.integer
    unstated = scales == FULL_RANGE and values.dtype != np.uint16
    if (
        unstated
        or values.dtype == np.uint8
        or not (scale and scale.holds(values.min(), values.max()))
    ):
        scale = None
    pixels = to_bytes(values, scale)
    return as_shown(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
