"""What the images hold: their bands, their kind of values, their size and their brightness."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphattn.errors import InputError
from graphattn.support.randomness import generators_kept
from graphattn.vision.data.collection import Images
from graphattn.vision.images.colour import LUMA
from graphattn.vision.images.reading import Description, UnreadableImage

SAMPLE_SIZE = 1000
_THUMBNAIL = 64
_DECODE_SIZE = 256  # a size is exact below twice this, which is all that choosing one needs


@dataclass(frozen=True)
class Survey:
    """The size and the moments are estimates from `SAMPLE_SIZE` images. The rest is of them all.

    Attributes:
        size: The median (height, width).
        has_bytes, has_floats: Whether any image is of that kind.
        pixels: Whether black and white are known: all floats lie in 0..1, and all integers are
            bytes or fill 16 bits.
        moments: The mean and the deviation for each number of channels that the images can have,
            with white as 1 if they are `pixels`.
    """

    size: tuple[int, int]
    channels: int
    has_bytes: bool
    has_floats: bool
    pixels: bool
    moments: dict[int, tuple[tuple[float, ...], tuple[float, ...]]]


def survey(train: Images, val: Images) -> Survey:
    """Only the training images shape the estimates."""
    described = train.describe() | val.describe()
    bands = {each.bands for each in described} or {1}
    if len(bands) > 1 and bands != {1, 3}:
        raise InputError(f"the images must have one number of bands, got {sorted(bands)}")
    floats = [each for each in described if each.dtype.kind == "f"]
    deep = [each for each in described if each.dtype == np.uint16]
    others = [*described - {*floats, *deep}]
    has_bytes = any(each.dtype == np.uint8 for each in others)
    # Cameras of 10 to 14 bits write 16-bit files too, and which depth is not declared.
    full_depth = not deep or has_bytes or max(each.high for each in deep) >= 2**15
    pixels = _within(floats, 1) and _within(others, 255) and full_depth

    with generators_kept():  # a Dataset's transform draws from them
        size, means, variances = _estimate(train, max(bands), pixels)
    mean, std = means.mean(0), np.sqrt(variances.mean(0) + means.var(0))
    if floats or deep or not pixels:
        std[std == 0] = 1  # a constant channel
    else:
        mean, std = mean.round(4), std.clip(min=0.01).round(4)
    widest = max(bands)
    columns = {widest: [*range(widest)]}
    if widest in (1, 3):
        columns = {1: [widest], 3: [0, 0, 0]} | columns
    moments = {n: (tuple(mean[at].tolist()), tuple(std[at].tolist())) for n, at in columns.items()}
    return Survey(size, widest, has_bytes, bool(floats), pixels, moments)


def _within(described: Sequence[Description], white: int) -> bool:
    return all(each.low >= 0 and each.high <= white for each in described)


def _estimate(
    images: Images, bands: int, pixels: bool
) -> tuple[tuple[int, int], NDArray[Any], NDArray[Any]]:
    """The median size, and each sampled image's mean and variance in each band and as grey."""
    rows = np.unique(np.linspace(0, len(images) - 1, SAMPLE_SIZE).round().astype(np.int64))
    sizes, problems, means, variances = [], [], [], []
    for row in rows:
        try:
            image = np.atleast_3d(np.asarray(images.open(row, _DECODE_SIZE)))
        except UnreadableImage as error:
            problems.append(str(error))
            continue
        sizes.append(image.shape[:2])
        step = max(1, max(image.shape[:2]) // _THUMBNAIL) if image.dtype == np.uint8 else 1
        values = image[::step, ::step].reshape(-1, image.shape[2]).astype(float)
        if pixels and image.dtype.kind != "f":
            values /= 65535 if image.dtype == np.uint16 else 255
        values = np.broadcast_to(values, (len(values), bands))
        values = np.column_stack([values, values @ LUMA if bands == 3 else values[:, 0]])
        means.append(values.mean(0))
        variances.append(values.var(0))
    refuse_many(problems, len(rows))
    height, width = np.median(sizes, axis=0).astype(int).tolist()
    return (height, width), np.array(means), np.array(variances)


def refuse_many(problems: list[str], total: int) -> None:
    """A few unreadable images are skipped. Over half, or over five and over 5%, is an error."""
    if len(problems) > min(total / 2, max(5, total / 20)):
        examples = "".join(f"\n  {problem}" for problem in problems[:5])
        raise InputError(
            f"{len(problems):,} of {total:,} images looked at cannot be read, too many to skip; "
            f"mend or remove them:{examples}"
        )
