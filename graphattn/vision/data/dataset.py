"""A data set: its classes and its splits."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from graphattn.errors import InputError, counted
from graphattn.vision.data.collection import ArrayImages, Images, Indices, Mask
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.images.scale import (
    BYTE,
    UNIT,
    UNRECORDED,
    Scale,
    Scales,
    byte_scale,
    to_bytes,
)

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
        scales: What `in_bytes` found that a model must know.
    """

    source: str
    classes: tuple[str, ...]
    splits: dict[str, Images]
    flip: bool | None = None
    notes: tuple[str, ...] = ()
    scales: Scales = field(default_factory=Scales)

    def classes_in(self, split: str) -> list[str]:
        """The classes that have an image in `split`."""
        return [self.classes[label] for label in np.unique(self.splits[split].labels)]

    def noting(self, *notes: str) -> Self:
        """The same data with further notes, each once."""
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def holding_out(self, held: Mask, note: str) -> Self:
        """The same data with the `held` images of `train` as `val`."""
        if not held.any():
            raise InputError(
                "every class has a single image, or only copies of one, so none can be held out "
                "for validation"
            )
        parts = {"train": np.flatnonzero(~held), "val": np.flatnonzero(held)}
        splits = self.splits | {name: self.splits["train"].subset(parts[name]) for name in parts}
        return replace(self, splits={k: v for k, v in splits.items() if len(v)}).noting(note)

    def without(self, split: str, dropped: Mask, which: str) -> Self:
        """The same data without some images of a split, and a note that counts them."""
        if not dropped.any():
            return self
        kept = self.splits[split].subset(np.flatnonzero(~dropped))
        note = f"Leaving out {counted(int(dropped.sum()), f'{split} image')} {which}."
        return replace(self, splits=self.splits | {split: kept}).noting(note)

    def in_bytes(self, stored: Scales | None = None) -> Self:
        """Arrays as bytes, if that loses nothing or a model has `stored` their scale."""
        stored = stored or Scales()
        arrays = {
            split: images.items
            for split, images in self.splits.items()
            if isinstance(images, ArrayImages) and images.items.dtype != np.uint8
        }
        scales = {split: _scale_of(values, stored) for split, values in arrays.items()}
        if not all(scales.values()):
            return self
        splits, found = dict(self.splits), Scales()
        for split, values in arrays.items():
            scale = scales[split] or BYTE
            splits[split] = replace(splits[split], items=to_bytes(values, scale))
            if scale != (UNIT if values.dtype.kind == "f" else BYTE):
                kind = "floating" if values.dtype.kind == "f" else "integer"
                found = found._replace(**{kind: scale})
        return replace(self, splits=splits, scales=found)

    def for_model(self, view: Preprocessing) -> Self:
        """Arrays as a trained model's run held them."""
        return self if view.floats == "raw" else self.in_bytes(view.scales)

    def named(self, names: Sequence[str]) -> Self:
        """Data whose classes are the numbers 0, 1, 2…, with `names` for them."""
        places = {str(place): class_name(name) for place, name in enumerate(names)}
        if wrong := [label for label in self.classes if plain_number(label) not in places]:
            raise InputError(
                f"classes names {counted(len(names), 'label')}, counted from 0, but {self.source} "
                f"has {listed(wrong)}"
            )
        return replace(self, classes=tuple(places[plain_number(label)] for label in self.classes))

    def relabelled(self, split: str, classes: Sequence[str], owner: str) -> Images:
        """A split with its labels counted in `classes`, which are those of `owner`."""
        numbers = {name: number for number, name in enumerate(classes)}
        numbers = {plain_number(name): numbers[name] for name in classes} | numbers  # `1.0` is `1`
        table = np.array([numbers.get(n, numbers.get(plain_number(n), -1)) for n in self.classes])
        labels = self.splits[split].labels
        if unknown := [self.classes[label] for label in np.unique(labels) if table[label] < 0]:
            raise InputError(
                f"the {split} split of {self.source} has {listed(unknown)}, which {owner} lacks; "
                f"its classes are {listed(classes)}"
            )
        return replace(self.splits[split], labels=table.astype(np.int64)[labels])


def _scale_of(values: NDArray[Any], stored: Scales) -> Scale | None:
    scale = stored.of(values)
    first_release = stored == UNRECORDED  # it took the narrowest of these that held the values
    if scale in (None, UNIT, BYTE) and values.dtype != np.uint16 and (exact := byte_scale(values)):
        return exact
    if first_release:
        return next((s for s in (UNIT, BYTE, scale) if s and values.max() <= s.white), None)
    return scale if scale and scale.holds(values) else None


def draw(labels: Indices, fraction: float, seed: int, barred: Mask | None = None) -> Mask:
    """Pick `fraction` of every class: at least one image, but never its last nor a barred one."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        free = rows if barred is None else rows[~barred[rows]]
        held[free[: min(max(1, round(fraction * len(rows))), len(rows) - 1)]] = True
    return held


def draw_distinct(images: Images, fraction: float, seed: int, barred: Mask) -> Mask:
    """`draw`, keeping an image's copies with it. If all are barred, none is."""
    contents, labels = images.ids[:, 0], images.labels
    first = np.sort(np.unique(contents, return_index=True)[1])
    held = draw(labels[first], fraction, seed, barred[first])
    held = held if held.any() else draw(labels[first], fraction, seed)
    return np.isin(contents, contents[first[held]])


def class_name(text: str) -> str:
    """One spelling for spaces, and for accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def plain_number(label: str) -> str:
    """`1` for `1.0`, `1,0` or `1.0e+00`. Any other label stays, as does the ambiguous `1.000`."""
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]", label) and float(label).is_integer():
        return str(int(float(label)))
    whole = re.fullmatch(r"(-?[0-9]+)(?:[.,]00?|\.0{4,})", label)
    return whole[1] if whole else label


def words_in(name: str) -> list[str]:
    """The words of `seg_train`, `PublicTest` or `val2017`, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)]


def split_in(name: str) -> str | None:
    """The split that a name such as `seg_train` or `testset` speaks of, if of just one."""
    words = (*words_in(name), name.lower())
    found = {SPLITS.get(re.sub("(set|data)$", "", word)) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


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
