"""One scale for all the 16-bit and floating-point files of a data set."""

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np

from graphattn.vision.data.collection import FileImages, Images
from graphattn.vision.data.dataset import Dataset
from graphattn.vision.data.survey import spread_rows
from graphattn.vision.images.reading import UnreadableImage, is_deep, opened
from graphattn.vision.images.scale import Scale, Scales, announce, find_scale

_KINDS = {"integer": "u", "floating": "f"}
_WIDEST = Scale(0, 65535)


def with_scales(dataset: Dataset, known: Scales | None) -> Dataset:
    """`dataset` on the `known` scales, and where there is none on what a sample of it shows."""
    scales, notes = (known or Scales())._asdict(), []
    for kind, ranges in _ranges(dataset).items():
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        what = f"The pixels of the {kind} images"
        up_to_one = sum(Scale(-1, 1).holds(*each) for each in ranges)
        if kind == "colour":
            if high < 16:
                notes.append(
                    "Warning: the 16-bit colour images are nearly black, as only their upper "
                    "8 bits are read. Stretch them to the full range."
                )
        elif kind == "floating" and not scales[kind] and len(ranges) / 3 < up_to_one and high > 127:
            notes.append(f"{what} reach 1 in some and {high:g} in others: each has its own scale.")
        else:
            where = f"the pixels of the {kind} images in {dataset.source}"
            scales[kind] = scales[kind] or find_scale(low, high, _KINDS[kind], where)
            notes.append(announce(what, low, high, scales[kind]))
    found = Scales(**scales)
    splits: dict[str, Images] = {
        name: replace(images, scales=found) if isinstance(images, FileImages) else images
        for name, images in dataset.splits.items()
    }
    return replace(dataset, splits=splits, scales=found).noting(*notes)


def _ranges(dataset: Dataset) -> dict[str, list[tuple[float, float]]]:
    """The least and greatest value of each deep file in a sample. No other file is decoded."""
    ranges: dict[str, list[tuple[float, float]]] = {}
    for images in dataset.splits.values():
        assert isinstance(images, FileImages)
        for name in images.items[spread_rows(len(images))]:
            with suppress(UnreadableImage), opened(images.root / os.fsdecode(name)) as file:
                if is_deep(file):
                    kind = "floating" if file.mode == "F" else "integer"
                elif file.mode == "RGB" and "RGB;16" in str(file.tile):
                    kind = "colour"
                else:
                    continue
                values = np.asarray(file)
                low, high = float(values.min()), float(values.max())
                # Any other is named when it is read, and must not decide for the rest.
                if high <= _WIDEST.white and low >= (-255 if kind == "floating" else 0):
                    ranges.setdefault(kind, []).append((low, high))
    return ranges
