"""Colour profiles, and colour as grey."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

LUMA = (0.299, 0.587, 0.114)  # as Pillow turns colour grey


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An `L`, `RGB` or `CMYK` image with that embedded profile, as sRGB in `L` or `RGB`."""
    transform = srgb_transform(profile, image.mode)
    shown = transform.apply(image) if transform else image
    mode = "L" if image.mode == "L" else "RGB"
    return shown if shown.mode == mode else shown.convert(mode)


@lru_cache(maxsize=32)
def srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to do. Like a viewer, it passes over a profile that is damaged."""
    if not profile:
        return None
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share it
        )
    except ImageCms.PyCMSError:
        return None
    return None if mode == "RGB" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Most profiles are sRGB under another name, and applying one costs more than decoding."""
    cube = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, 1, -1).T
    shown = np.asarray(transform.apply(Image.fromarray(cube.astype(np.uint8))))
    return bool(abs(shown - cube).max() <= 1)
