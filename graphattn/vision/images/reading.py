"""Decoding an image file the way a viewer shows it. Training and prediction both read here."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from graphattn.errors import InputError, by
from graphattn.vision.images.scale import Scales, to_bytes

MAX_PIXELS = 120_000_000

# Formats that Pillow only writes or recognises, or for which it would start another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"}
# A PNG's transparent colour is given at the file's depth, but Pillow scales the pixels to 8 bits.
_TO_8_BITS = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}
_OWN = Scales()


class UnreadableImage(InputError):
    """An image that is missing, damaged, too large or in an unknown format."""


@cache
def suffixes() -> frozenset[str]:
    """Pillow's. A phone's photos are among them even if unreadable, so that they are reported."""
    known = Image.registered_extensions()
    return frozenset(
        {".avif", ".heic", ".heif", *(s for s in known if known[s] not in _NOT_DECODED)}
    )


def read_image(path: str | Path, at_least: int | None = None, scales: Scales = _OWN) -> Image.Image:
    """The first frame, `as_shown`.

    With `at_least`, a large JPEG is decoded at a reduced scale that keeps both sides that long.
    """
    with opened(path) as file:
        if at_least:
            file.draft(file.mode, (at_least, at_least))
        if file.format == "PNG" and "transparency" in file.info and file.tile:
            scale = _TO_8_BITS.get(str(file.tile[0][3]))
            if scale:
                key = np.minimum(np.multiply(file.info["transparency"], scale), 255).astype(int)
                file.info["transparency"] = tuple(key.tolist()) if key.ndim else int(key)
        return as_shown(file, scales)


@contextmanager
def opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """A file that is not yet decoded. Any failure within becomes an `UnreadableImage`."""
    try:
        # The warnings are about odd metadata, and Pillow's own limit on the size.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"{by(file.size)} is beyond the limit of {MAX_PIXELS:,} pixels")
            yield file
        return
    except Image.DecompressionBombError:
        reason = f"it is beyond the limit of {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        empty = Path(path).stat().st_size == 0
        reason = "the file is empty" if empty else "it is damaged or in no format that Pillow reads"
    except Exception as error:  # each of Pillow's decoders raises what it likes
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise UnreadableImage(f"cannot read {path}: {reason}")


def as_shown(image: Image.Image, scales: Scales = _OWN) -> Image.Image:
    """A copy that is upright, in 8-bit `L` or `RGB`, with any transparency laid on white."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if is_deep(image):
        image = _from_deep_grey(image, scales)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey of more than 8 bits, which Pillow would clip to make bytes."""
    return image.mode[0] in "IF"


def _from_deep_grey(image: Image.Image, scales: Scales) -> Image.Image:
    values = np.asarray(image)
    scale = scales.floating if image.mode == "F" else scales.integer
    if scale and not scale.holds(low := values.min(), high := values.max()):
        raise InputError(
            f"its values run from {low:g} to {high:g}, but the data's scale is {scale}"
        )
    grey = to_bytes(values, scale)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
