"""Decoding an image file the way a viewer shows it. Training and prediction both read here."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from graphattn.errors import InputError, by
from graphattn.vision.images.colour import srgb_transform, to_srgb

pi_heif.register_heif_opener()

MAX_PIXELS = 120_000_000

# Bytes in Pillow's `L` or `RGB`, or else `(height, width, bands)` numbers.
Decoded = Image.Image | NDArray[Any]

# Formats that Pillow only writes or recognises, or for which it would start another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"}
# A PNG's transparent colour is given at the file's depth, but Pillow scales the pixels to 8 bits.
_TO_8_BITS = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}
_GREY_MODES = ("1", "L", "LA")
_WHITE = 65535


class UnreadableImage(InputError):
    """An image that is missing, damaged, too large or in an unknown format."""


class Description(NamedTuple):
    """What one image holds, or an array of them. Bytes are not searched for their extremes."""

    bands: int
    dtype: np.dtype[Any]
    low: float = 0
    high: float = 255

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        if values.dtype == np.uint8:
            return cls(values.shape[-1], values.dtype)
        return cls(values.shape[-1], values.dtype, float(values.min()), float(values.max()))


@cache
def suffixes() -> frozenset[str]:
    """Pillow's. AVIF is among them even if it lacks the codec, so that such files are reported."""
    known = Image.registered_extensions()
    return frozenset({".avif", *(s for s in known if known[s] not in _NOT_DECODED)})


def read_image(path: str | Path, at_least: int | None = None, shown: bool = True) -> Decoded:
    """The first frame, `as_shown` or else as torchvision reads it.

    With `at_least`, a large JPEG is decoded at a reduced scale that keeps both sides that long.
    """
    with opened(path) as file:
        if at_least:
            file.draft(file.mode, (at_least, at_least))
        if not shown:
            return file.convert("RGB")
        if _is_deep_colour(file):
            return _deep_colour(file, path)
        if file.format == "PNG" and "transparency" in file.info:
            scale = _TO_8_BITS.get(_layout(file))
            if scale:
                key = np.minimum(np.multiply(file.info["transparency"], scale), 255).astype(int)
                file.info["transparency"] = tuple(key.tolist()) if key.ndim else int(key)
        return as_shown(file)


def describe(path: str | Path) -> Description:
    """From the header. Only a file of more than 8 bits is decoded."""
    with opened(path) as file:
        if not (_is_deep_grey(file) or _is_deep_colour(file)):
            return Description(1 if file.mode in _GREY_MODES else 3, np.dtype(np.uint8))
    return Description.of(np.asarray(read_image(path)))


@contextmanager
def opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """A file that is not yet decoded. Any failure within becomes an `UnreadableImage`."""
    try:
        with Image.open(path) as file:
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
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    raise UnreadableImage(f"cannot read {path}: {reason}")


def as_shown(image: Image.Image) -> Decoded:
    """A copy that is upright and in sRGB, with any transparency laid on white."""
    if _is_deep_grey(image):
        return _deep_grey(image)
    image = _upright(image)
    mode = "L" if image.mode in _GREY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
    profile = image.info.get("icc_profile")
    if not image.has_transparency_data:
        return to_srgb(image.convert(mode), profile)
    image = image.convert("RGBA")
    shown = Image.new(mode, image.size, "white")
    shown.paste(to_srgb(image.convert(mode), profile), mask=image.getchannel("A"))
    return shown


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(image) if turned else image


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _deep_grey(image: Image.Image) -> NDArray[Any]:
    values = np.array(_upright(image))[..., None]
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        values = values.astype(np.uint16)
    if not np.isfinite(values).all():
        raise InputError("it has values that are not finite")
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        values = (1 if image.mode == "F" else _WHITE) - values
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = _WHITE
    return values


def _layout(file: ImageFile.ImageFile) -> str:
    """Pillow's name for how a PNG or a TIFF stores its pixels, such as `RGB;16B`."""
    if file.format not in ("PNG", "TIFF") or not file.tile:
        return ""
    arguments: Any = file.tile[0][3]
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _is_deep_colour(file: ImageFile.ImageFile) -> bool:
    """One with a profile to apply is a photograph, and is read at `ImageCms`'s 8 bits."""
    deep = re.fullmatch("(RGB[AX]?|LA);16[BLN]", _layout(file))
    return bool(deep) and not srgb_transform(file.info.get("icc_profile"), "RGB")


def _deep_colour(file: ImageFile.ImageFile, path: str | Path) -> NDArray[np.uint16]:
    """Pillow keeps each value's upper byte. Told of the other byte order, it keeps the lower."""
    bands, _, order = _layout(file).partition(";16")
    if bands == "LA":  # the four bytes of a pixel fit those of RGBA
        values = _decoded_as(file, "RGBA").view(">u2").astype(np.uint16)
    else:
        other = "B" if order == "L" or (order == "N" and sys.byteorder == "little") else "L"
        with Image.open(path) as again:
            lower = _decoded_as(again, f"{bands};16{other}")
        values = np.stack([lower, np.asarray(_upright(file))], -1).view("<u2")[..., 0]
    if bands.endswith("A"):
        opacity = values[..., -1:] / np.float32(_WHITE)
        values = np.rint(values[..., :-1] * opacity + _WHITE * (1 - opacity)).astype(np.uint16)
    elif "transparency" in file.info:
        values[(values == file.info["transparency"]).all(2)] = _WHITE
    return values


def _decoded_as(file: Any, layout: str) -> NDArray[np.uint8]:
    for place, tile in enumerate(file.tile):
        fields = (*tile[:3], layout if isinstance(tile[3], str) else (layout, *tile[3][1:]))
        file.tile[place] = getattr(tile, "_make", tuple)(fields)  # named since Pillow 11
    return np.array(_upright(file))
