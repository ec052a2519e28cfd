"""What a sample of the images tells: their size, their channels and their statistics."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from graphattn.errors import InputError
from graphattn.vision.data.collection import ArrayImages, Images, Indices
from graphattn.vision.images.reading import UnreadableImage

SAMPLE_SIZE = 1000
_THUMBNAIL = 64
_DECODE_SIZE = 256  # a size is exact below twice this, which is all that choosing one needs


@dataclass(frozen=True)
class Survey:
    """`size` is the median (height, width). `moments[channels]` is the mean and the deviation."""

    size: tuple[int, int]
    channels: int
    moments: dict[int, tuple[tuple[float, ...], tuple[float, ...]]]


def spread_rows(count: int) -> Indices:
    """Up to `SAMPLE_SIZE` of `count` rows, spread evenly."""
    return np.unique(np.linspace(0, count - 1, SAMPLE_SIZE).round().astype(np.int64))


def survey(images: Images) -> Survey:
    """Look at a sample of the images."""
    rows = spread_rows(len(images))
    sizes, problems, colour = [], [], False
    sums = np.zeros((2, 4))  # mean and mean square, of red, green, blue and grey
    for row in rows:
        try:
            image = images.open(row, _DECODE_SIZE)
        except UnreadableImage as error:
            problems.append(str(error))
            continue
        sizes.append((image.height, image.width))
        image.thumbnail((_THUMBNAIL, _THUMBNAIL), Image.Resampling.NEAREST, reducing_gap=None)
        planes = np.dstack([np.asarray(image.convert(mode)) for mode in ("RGB", "L")])
        pixels = planes.reshape(-1, 4).T / 255
        colour = colour or bool((pixels[:2] != pixels[1:3]).any())
        sums += pixels.mean(1), np.square(pixels).mean(1)
    refuse_many(problems, len(rows))

    mean, square = sums / len(sizes)
    std = np.sqrt(np.maximum(square - mean**2, 1e-4))  # a constant channel must not divide by 0
    means, stds = tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())
    height, width = np.median(sizes, axis=0).astype(int).tolist()
    channels = images.items.shape[3] if isinstance(images, ArrayImages) else 3 if colour else 1
    return Survey((height, width), channels, {1: (means[3:], stds[3:]), 3: (means[:3], stds[:3])})


def refuse_many(problems: list[str], total: int) -> None:
    """A few unreadable images are skipped. Over half, or over five and over 5%, is an error."""
    if len(problems) > min(total / 2, max(5, total / 20)):
        examples = "".join(f"\n  {problem}" for problem in problems[:5])
        raise InputError(
            f"{len(problems):,} of {total:,} images looked at cannot be read, too many to skip; "
            f"mend or remove them:{examples}"
        )
