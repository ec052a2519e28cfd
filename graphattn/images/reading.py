"""Decoding an image file the way a viewer shows it. Training and prediction both read here."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from graphattn.errors import InputError, by

MAX_PIXELS = 120_000_000

# HEIC is listed so that a phone's photos are reported as unreadable, not passed over.
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm avif heic heif".split()  # noqa: SIM905
)

# A PNG's transparent colour is given at the file's depth, but Pillow scales the pixels to 8 bits.
_TO_8_BITS = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}


class UnreadableImage(InputError):
    """An image that is missing, damaged, too large or in an unknown format."""


def read_image(path: str | Path, at_least: int | None = None) -> Image.Image:
    """The first frame, upright, in 8-bit `L` or `RGB`, with any transparency laid on white.

    With `at_least`, a large JPEG is decoded at a reduced scale that keeps both sides that long.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # odd metadata, and Pillow's own size warning
            return _decode(Path(path), at_least)
    except Image.DecompressionBombError:
        reason = f"it is beyond the limit of {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        empty = Path(path).stat().st_size == 0
        reason = "the file is empty" if empty else "it is damaged or in no format that Pillow reads"
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow raises all four
        reason = getattr(error, "strerror", None) or str(error)
    raise UnreadableImage(f"cannot read {path}: {reason}")


def _decode(path: Path, at_least: int | None) -> Image.Image:
    with Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{by(file.size)} is beyond the limit of {MAX_PIXELS:,} pixels")
        if at_least:
            file.draft(file.mode, (at_least, at_least))
        if file.format == "PNG" and "transparency" in file.info and file.tile:
            scale = _TO_8_BITS.get(str(file.tile[0][3]))
            if scale:
                key = np.minimum(np.multiply(file.info["transparency"], scale), 255).astype(int)
                file.info["transparency"] = tuple(key.tolist()) if key.ndim else int(key)
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        image = _from_deep_grey(file) if file.mode[0] in "IF" else file
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert(mode)


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """Scale 16-bit or floating-point grey to 8 bits, which Pillow would clip."""
    values = np.asarray(image)
    white = 65535
    if image.mode == "F":
        white = next((top for top in (1, 255) if values.max() <= top), white)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, beyond 16 bits")
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
