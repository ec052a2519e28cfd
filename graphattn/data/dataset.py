"""A data set: its classes and its splits."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphattn.data.collection import Images, Indices
from graphattn.errors import InputError

# What people call a split, in lower case, and what we call it.
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Dataset:
    """Labelled images, in splits named `train`, `val` and `test`. Undivided data is all `train`.

    Attributes:
        source: What `open_dataset` takes to find it again from any folder.
        classes: The names of the labels.
        splits: Those that exist. None is empty.
        flip: Whether mirrored images suit the data, if that is known.
        notes: What the user should hear about how it was read.
    """

    source: str
    classes: tuple[str, ...]
    splits: dict[str, Images]
    flip: bool | None = None
    notes: tuple[str, ...] = ()

    def classes_in(self, split: str) -> list[str]:
        """The classes that have an image in `split`."""
        return [self.classes[label] for label in np.unique(self.splits[split].labels)]

    def relabelled(self, split: str, classes: Sequence[str], owner: str) -> Images:
        """A split with its labels counted in `classes`, which are those of `owner`."""
        numbers = {name: number for number, name in enumerate(classes)}
        if all(map(str.isdecimal, self.classes)) and not any(map(str.isdecimal, classes)):
            numbers = {str(number): number for number in numbers.values()}  # data without names
        if unknown := [name for name in self.classes_in(split) if name not in numbers]:
            raise InputError(
                f"the {split} split of {self.source} has {listed(unknown)}, which {owner} lacks; "
                f"its classes are {listed(classes)}"
            )
        table = np.array([numbers.get(name, -1) for name in self.classes], dtype=np.int64)
        return replace(self.splits[split], labels=table[self.splits[split].labels])


def hold_out(images: Images, fraction: float, seed: int) -> tuple[Images, Images]:
    """Split off `fraction` of every class: at least one image, but never its last."""
    order = np.random.default_rng(seed).permutation(len(images))
    order = order[np.argsort(images.labels[order], kind="stable")]
    held = np.zeros(len(images), dtype=bool)
    for rows in np.split(order, np.flatnonzero(np.diff(images.labels[order])) + 1):
        held[rows[: min(max(1, round(fraction * len(rows))), len(rows) - 1)]] = True
    if not held.any():
        raise InputError("every class has a single image, so none can be held out for validation")
    return images.subset(np.flatnonzero(~held)), images.subset(np.flatnonzero(held))


def class_name(text: str) -> str:
    """One spelling for spaces, and for accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def number_classes(
    names: dict[str, list[str]],
) -> tuple[tuple[str, ...], dict[str, Indices]]:
    """The classes named in any split, in order, and each split's names as numbers."""
    found = {name for split in names.values() for name in split}
    whole = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in found)
    classes = tuple(sorted(found, key=lambda name: (int(name) if whole else 0, name)))
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, {
        split: np.array([numbers[name] for name in given], dtype=np.int64)
        for split, given in names.items()
    }


def listed(names: Sequence[str], most: int = 10) -> str:
    """Names for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more
