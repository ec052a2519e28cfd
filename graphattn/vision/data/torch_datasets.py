"""A caller's torch `Dataset` of (image, label), or a pair of them."""

import operator
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from graphattn.errors import InputError
from graphattn.support.randomness import generators_kept, seed_all
from graphattn.vision.data.collection import ArrayImages, Images, Indices, digests
from graphattn.vision.data.dataset import Dataset, class_name, number_classes
from graphattn.vision.data.sources import open_dataset
from graphattn.vision.images.memory import Picture, as_array, as_image
from graphattn.vision.images.scale import Scales, announce, find_scale

SOURCE = "torch Dataset "
HELD_BYTES = 2**30  # a split that is no larger, of one shape and never random, is read just once
READ_TWICE = 100  # images, to find out whether its transforms are random

Moments = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class TorchData(Dataset):
    """`moments` is the normalisation that gives its floats back, if it holds floats."""

    moments: Moments | None = None


@dataclass(frozen=True)
class _Levels:
    """How values become pixels: by `scales`, or if normalised, by each channel's `extremes`."""

    scales: Scales = field(default_factory=Scales)
    extremes: NDArray[Any] | None = None

    def image(self, values: NDArray[Any]) -> Image.Image:
        if self.extremes is not None:
            black, white = self.extremes[:, : values.shape[2]]
            values = ((values - black) / (white - black)).clip(0, 1)
        return as_image(values, self.scales)


@dataclass(frozen=True, eq=False)
class LiveImages(Images):
    """`items` is each image's index in `origin`, which is asked every time, and a digest of it."""

    origin: Any
    levels: _Levels
    random: bool

    def _identify(self) -> Indices:
        return np.stack([self.items[:, 1], self.items.sum(1)], axis=1)

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        if self.random:
            seed_all(int(torch.randint(2**31, ())))  # torch's follows from the job's seed
        return self.levels.image(_item(self.origin, int(self.items[row, 0]))[0])


def varies(images: Images) -> bool:
    """Whether opening an image twice may give other pixels."""
    return isinstance(images, LiveImages) and images.random


def open_named(source: str, scales: Scales | None = None) -> Dataset:
    """`open_dataset`, for the `data` of a run."""
    if source.startswith(SOURCE):
        raise InputError(
            "the run was trained on a torch Dataset, which no file holds; give --data, "
            "or in Python give the Dataset again"
        )
    return open_dataset(source, scales)


def read_torch_datasets(data: Any, classes: Sequence[str] | None) -> TorchData:
    """Look at every image once, for the labels, the range of values and a checksum."""
    pair = isinstance(data, tuple | list) and len(data) == 2 and not _is_item(data[0])
    with generators_kept():
        scans = dict(zip(("train", "val"), map(_Scan, data if pair else [data]), strict=False))
    names, labels = _number(
        scans, _classes_of(scans["train"].origin) if classes is None else classes
    )
    levels, moments, notes = _levels([span for scan in scans.values() for span in scan.spans])
    splits = {split: scan.images(labels[split], levels) for split, scan in scans.items()}
    checksum = zlib.crc32(b"".join(scan.digests.tobytes() for scan in scans.values()))
    return TorchData(
        f"{SOURCE}{checksum:08x}", names, splits, notes=notes, scales=levels.scales, moments=moments
    )


class _Scan:
    """One pass over a split. `spans` has each channel's extremes for images that are not bytes."""

    def __init__(self, origin: Any) -> None:
        if not (hasattr(origin, "__len__") and hasattr(origin, "__getitem__") and len(origin)):
            raise InputError(
                "data is a name, a path, a Dataset of (image, label) with a length above 0, or a "
                f"pair of those, got a {type(origin).__name__}; of a DataLoader give its .dataset"
            )
        self.origin = origin
        self.labels: list[int | str] = []
        self.spans: list[NDArray[Any]] = []
        self.held: list[NDArray[Any]] | None = []
        self.digests = digests(map(self._visit, range(len(origin))))
        again = np.unique(np.linspace(0, len(origin) - 1, READ_TWICE).astype(int))
        seed_all(len(origin))
        second = digests(_item(origin, index)[0].tobytes() for index in again.tolist())
        self.random = bool((second != self.digests[again]).any())

    def _visit(self, index: int) -> bytes:
        seed_all(index)
        values, label = _item(self.origin, index)
        self.labels.append(label)
        if values.dtype != np.uint8:
            planes = np.ascontiguousarray(values.transpose(2, 0, 1))
            self.spans.append(np.stack([planes.min((1, 2)), planes.max((1, 2))]))
        if self.held is not None:
            alike = not self.held or values.shape == self.held[0].shape
            self.held.append(values.copy())
            if not alike or values.nbytes * len(self.origin) > HELD_BYTES:
                self.held = None
        return values.tobytes()

    def images(self, labels: Indices, levels: _Levels) -> Images:
        if self.held and not self.random:
            return ArrayImages(np.stack([as_array(levels.image(v)) for v in self.held]), labels)
        items = np.stack([np.arange(len(labels)), self.digests], axis=1)
        return LiveImages(items, labels, self.origin, levels, self.random)


def _is_item(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Picture)


def _item(origin: Any, index: int) -> tuple[NDArray[Any], int | str]:
    item = origin[index]
    try:
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise InputError(f"it must be (image, label), got a {type(item).__name__}")
        image, label = item
        if isinstance(label, str):
            return as_array(image), class_name(label)
        with suppress(TypeError):
            return as_array(image), operator.index(np.asarray(label).squeeze()[()])
        raise InputError(f"a label is a whole number or a name, got {label!r:.60}")
    except InputError as error:
        raise InputError(f"item {index} of the {type(origin).__name__}: {error}") from None


def _classes_of(origin: Any) -> Sequence[str] | None:
    while isinstance(origin, torch.utils.data.Subset):
        origin = origin.dataset
    return getattr(origin, "classes", None)


def _number(
    scans: dict[str, _Scan], classes: Sequence[str] | None
) -> tuple[tuple[str, ...], dict[str, Indices]]:
    if classes is None:
        return number_classes({split: [*map(str, scan.labels)] for split, scan in scans.items()})
    names = tuple(class_name(str(name)) for name in classes)
    if isinstance(classes, str) or len(set(names)) < len(names):
        raise InputError(f"classes needs a different name for each label, got {classes!r:.200}")
    numbers = {key: number for number, name in enumerate(names) for key in (number, name)}
    for label in {label for scan in scans.values() for label in scan.labels} - numbers.keys():
        raise InputError(f"the label {label!r} is not among the {len(names):,} classes")
    return names, {
        split: np.array([numbers[label] for label in scan.labels], np.int64)
        for split, scan in scans.items()
    }


def _levels(spans: list[NDArray[Any]]) -> tuple[_Levels, Moments | None, tuple[str, ...]]:
    """One reading of the values for all splits, the way back from it, and a note on it."""
    if not spans:
        return _Levels(), None, ()
    spans = [np.broadcast_to(span[:, : 1 if span.shape[1] < 3 else 3], (2, 3)) for span in spans]
    black, white = np.min(spans, (0, 1)), np.max(spans, (0, 1))
    low, high, kind = float(black.min()), float(white.max()), black.dtype.kind
    try:
        scale = find_scale(low, high, kind, "the Dataset's values")
    except InputError:
        if kind != "f" or not (np.isfinite([low, high]).all() and (black < white).all()):
            raise
        levels = _Levels(extremes=np.stack([black, white]))
        note = (
            f"The Dataset's values run from {low:.3g} to {high:.3g}: taken as normalised, with "
            "each channel's extremes as black and white."
        )
    else:
        note = announce("The Dataset's values", low, high, scale)
        if kind != "f":
            return _Levels(Scales(integer=scale)), None, (note,)
        levels, (black, white) = _Levels(Scales(floating=scale)), np.outer(scale, np.ones(3))
    mean, std = -black / (white - black), 1 / (white - black)
    return levels, (tuple(mean.tolist()), tuple(std.tolist())), (note,)
