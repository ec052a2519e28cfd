"""A caller's torch `Dataset` of (image, label), or a pair of them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from graphattn.errors import InputError
from graphattn.support.randomness import generators_kept, seed_all
from graphattn.vision.data.collection import ArrayImages, Images, Indices
from graphattn.vision.data.dataset import Dataset, class_name, number_classes
from graphattn.vision.data.scanning import Names, Scan, read_item
from graphattn.vision.data.sources import TORCH_DATASET
from graphattn.vision.data.transforms import Steps
from graphattn.vision.images.memory import Picture
from graphattn.vision.images.reading import Decoded, Description
from graphattn.vision.images.scale import Scales


@dataclass(frozen=True, kw_only=True)
class TorchData(Dataset):
    """`origins` has the caller's Datasets, and the rest is as in `Scan`."""

    origins: list[Any]
    steps: Steps | None
    shown: bool

    def in_bytes(self, stored: Scales | None = None) -> Self:
        """Its floats stay as it gives them."""
        return self


@dataclass(frozen=True, eq=False)
class LiveImages(Images):
    """`items` is each image's index in `origin`, which is asked every time, and a digest of it."""

    origin: Any
    described: set[Description]
    fixed: bool

    @property
    def varies(self) -> bool:
        return not self.fixed

    def describe(self) -> set[Description]:
        return self.described

    def open(self, row: int, at_least: int | None = None) -> Decoded:
        if not self.fixed:
            seed_all(int(torch.randint(2**31, ())))  # torch's follows from the job's seed
        return read_item(self.origin, int(self.items[row, 0]))[0]


def read_torch_datasets(data: Any, classes: Sequence[str] | None) -> TorchData:
    """Look at every image, for the labels, the kind of values and what tells copies apart."""
    pair = isinstance(data, tuple | list) and len(data) == 2 and not _is_item(data[0])
    origins = list(data) if pair else [data]
    with generators_kept():
        scans = dict(zip(("train", "val"), map(Scan, origins), strict=False))
    if not pair and (index := scans["train"].unrepeatable) is not None:
        raise InputError(
            f"item {index} of the {type(data).__name__} differs each time, whatever the seed, so "
            "its copies cannot be kept out of validation; give a pair of Datasets, for training "
            "and validation, or put the random step in the Dataset's `transform`"
        )
    names, labels = _number(scans, classes)
    checksum = zlib.crc32(b"".join(scan.outputs.tobytes() for scan in scans.values()))
    steps = [scan.steps for scan in scans.values() if scan.steps]
    return TorchData(
        f"{TORCH_DATASET}{checksum:08x}",
        names,
        {split: _images(scan, labels[split]) for split, scan in scans.items()},
        origins=origins,
        steps=steps[-1] if steps else None,  # validation's, as it has no augmentations
        shown=all(scan.shown for scan in scans.values()),
    )


def _is_item(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Picture)


def _images(scan: Scan, labels: Indices) -> Images:
    if scan.held:
        return ArrayImages(np.stack(scan.held), labels, given_ids=scan.ids)
    items = np.stack([np.arange(len(labels)), scan.outputs], axis=1)
    return LiveImages(items, labels, scan.origin, scan.described, scan.fixed, given_ids=scan.ids)


def _number(
    scans: dict[str, Scan], classes: Sequence[str] | None
) -> tuple[Names, dict[str, Indices]]:
    """The classes, and the labels counted in them. A part with other names is matched by name."""
    declared = [
        *dict.fromkeys(names for scan in scans.values() for names, _ in scan.labels if names)
    ]
    hidden = {names for scan in scans.values() for names in scan.hidden}
    if hidden and len({*hidden, *declared}) > 1:
        raise InputError(
            "the Datasets are made of ones whose classes differ, so their labels may not mean the "
            "same; give each of your own an attribute `classes`, with the name of each label"
        )
    if classes is None and not declared:
        return number_classes({s: [str(label) for _, label in scans[s].labels] for s in scans})
    first = next((names for names, _ in scans["train"].labels if names), ())
    if classes is None:
        classes = [*declared[0], *sorted({n for names in declared for n in names} - {*declared[0]})]
    names = tuple(class_name(str(name)) for name in classes)
    if isinstance(classes, str) or len(set(names)) < len(names):
        raise InputError(f"classes needs a different name for each label, got {classes!r:.200}")
    numbers = {key: number for number, name in enumerate(names) for key in (number, name)}
    places = {name: place for place, name in enumerate(first)}

    def number(own: Names, label: int | str) -> int:
        if isinstance(label, int) and own and own is not first and own != first:
            if not 0 <= label < len(own):
                raise InputError(f"the label {label} is not among its {len(own):,} classes")
            label = places.get(own[label], own[label])
        if label not in numbers:
            raise InputError(f"the label {label!r} is not among the {len(names):,} classes")
        return numbers[label]

    return names, {s: np.array([number(*each) for each in scans[s].labels]) for s in scans}
