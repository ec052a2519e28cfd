"""Data sets that are arrays: `.npz` files and MNIST's IDX files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphattn.errors import InputError, counted
from graphattn.vision.data.collection import ArrayImages, Images
from graphattn.vision.data.dataset import (
    SPLITS,
    Dataset,
    class_name,
    listed,
    number_classes,
    words_in,
)
from graphattn.vision.data.labels import tidy_labels
from graphattn.vision.images.memory import bands_come_first, finite

Array = NDArray[Any]

_IDX_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(?:\.gz)?")
_NPZ_KEYS = {"x": "images", "images": "images", "y": "labels", "labels": "labels"}


def read_npz(path: Path) -> Dataset:
    """Read `x_train`, `y_train` and so on, or `train_images`, or just `x` and `y`."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged or is not an .npz file")
    try:
        with np.load(path, allow_pickle=False) as file:
            keys = list(file)
            chosen = _choose_keys(path, keys)
            parts = {s: {role: file[key] for role, key in chosen[s].items()} for s in chosen}
            names = _as_text(file["classes"].ravel()) if "classes" in keys else None
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}. It must hold plain arrays") from None
    dataset = from_arrays(str(path.resolve()), parts, names)
    used = {"classes", *(key for roles in chosen.values() for key in roles.values())}
    unused = [key for key in keys if key not in used]
    return dataset.noting(f"Not using {listed(unused)} in {path}.") if unused else dataset


def _choose_keys(path: Path, keys: list[str]) -> dict[str, dict[str, str]]:
    """The key of each split's images and labels."""
    found: dict[str, dict[str, list[str]]] = {}
    for key in keys:
        words = words_in(key)
        roles = [_NPZ_KEYS[word] for word in words if word in _NPZ_KEYS]
        splits = [SPLITS[word] for word in words if word in SPLITS]
        if len(roles) == 1 and len(words) == 1 + len(splits):
            found.setdefault(splits[0] if splits else "", {}).setdefault(roles[0], []).append(key)
    # Beside `x_train`, `x` is most likely all the splits together.
    if whole := found.pop("", None):
        train = found.get("train", {})
        found["train"] = train if len(train) == 2 else whole | train
    if not found:
        raise InputError(f"{path} needs x_train and y_train, or x and y; it has {listed(keys)}")
    for split, twins in ((s, each) for s in found for each in found[s].values() if each[1:]):
        raise InputError(f"{path}: {listed(twins)} mean the same in the {split} split; keep one")
    return {split: {role: each[0] for role, each in found[split].items()} for split in found}


def find_idx(folder: Path) -> dict[str, dict[str, Path]]:
    """The IDX files in `folder`, by split and by role."""
    found: dict[str, dict[str, Path]] = {}
    for path in sorted(folder.glob("*ubyte*")):
        if path.is_file() and path.name[0] != "." and (match := _IDX_NAME.fullmatch(path.name)):
            found.setdefault(SPLITS.get(match[1], "test"), {}).setdefault(match[2], path)
    return found


def read_idx(folder: Path) -> Dataset:
    """Read a folder of IDX files, gzipped or not."""
    found = find_idx(folder)
    parts = {
        split: {role: _idx_array(found[split][role]) for role in found[split]} for split in found
    }
    dataset = from_arrays(str(folder.resolve()), parts, None)
    used = {path.name.removesuffix(".gz") for files in found.values() for path in files.values()}
    files = sorted(path.name for path in folder.glob("[!.]*ubyte*") if path.is_file())
    unused = [name for name in files if name.removesuffix(".gz") not in used]
    return dataset.noting(f"Not using {listed(unused)} in {folder}.") if unused else dataset


def _idx_array(path: Path) -> Array:
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        kind, rank = struct.unpack_from(">xxBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
        if kind == 8 and len(content) == 4 + 4 * rank + math.prod(shape):
            return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error):
        pass
    raise InputError(f"{path} is truncated or is not an IDX file of bytes")


def from_arrays(
    source: str, parts: Mapping[str, Mapping[str, Array]], names: Sequence[str] | None
) -> Dataset:
    """A data set from each split's `images` and `labels`."""
    pixels, given = {}, {}
    for split, arrays in parts.items():
        where = f"the {split} split of {source}"
        for role in ({"images", "labels"} if split == "train" else {"images"}) - arrays.keys():
            raise InputError(f"{where} has no {role}")
        pixels[split] = _channels_last(arrays["images"], where)
        count = len(pixels[split])
        given[split] = _as_labels(arrays["labels"], where) if "labels" in arrays else [""] * count
        if count != len(given[split]):
            raise InputError(f"{where} has {count:,} images but {len(given[split]):,} labels")

    given, notes = tidy_labels(given)
    for split, each in given.items():
        if count := each.count(""):
            notes.append(f"Leaving out {counted(count, f'{split} image')} without a label.")
    pixels = {split: pixels[split] for split in pixels if any(given[split])}
    if not pixels:
        raise InputError(f"{source} gives no image a label")
    classes, labels = number_classes({split: [*filter(None, given[split])] for split in pixels})
    if names is not None:
        numbers = all(parts[split]["labels"].dtype.kind not in "SU" for split in pixels)
        classes = _named(source, classes, [class_name(name) for name in names], numbers, notes)
    splits: dict[str, Images] = {}
    for split, images in pixels.items():
        rows = slice(None) if all(given[split]) else np.array(given[split]) != ""
        splits[split] = ArrayImages(images[rows], labels[split])
    return Dataset(source, classes, splits, notes=tuple(notes))


def _named(
    source: str, labels: tuple[str, ...], names: list[str], numbers: bool, notes: list[str]
) -> tuple[str, ...]:
    """The class of each label. `numbers` are places in `names` whenever they all can be."""
    places = {str(place): name for place, name in enumerate(names)}
    places |= {"False": names[0], "True": names[1]} if numbers and len(names) == 2 else {}
    wrong = [label for label in labels if label not in places]
    classes = labels
    if not {*labels} <= {*names} or (numbers and not wrong):
        if wrong:
            raise InputError(f"{source} names {len(names)} classes but has labels {listed(wrong)}")
        classes = tuple(places[label] for label in labels)
    if len(set(classes)) < len(classes):
        raise InputError(f"{source} gives two classes the same name: {listed(classes)}")
    if unused := sorted({*names} - {*classes}):
        notes.append(f"{source} has no image of {listed(unused)}.")
    return classes


def _channels_last(images: Array, where: str) -> Array:
    if images.ndim not in (3, 4) or not images.size:
        raise InputError(
            f"the images in {where} must be (count, height, width), with their bands last or "
            f"second if they have several, got shape {images.shape}"
        )
    if images.dtype.kind not in "buif":
        raise InputError(f"the images in {where} must be numbers, got {images.dtype}")
    if images.ndim == 3:
        images = images[..., None]
    elif bands_come_first(images.shape[1:]):
        images = np.moveaxis(images, 1, 3)
    images = finite(images, f"the images in {where}")
    return np.ascontiguousarray(images) if images.dtype == np.uint8 else images


def _as_labels(labels: Array, where: str) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "buif":
        marks = np.count_nonzero(labels, axis=1)
        if (marks <= 1).all() and (labels.sum(1) == marks).all():  # one-hot
            labels = np.where(marks, labels.argmax(1), np.nan)
    if labels.ndim != 1:
        raise InputError(
            f"{where} must have one label an image, or a row of 0 with a single 1; "
            f"got shape {labels.shape}"
        )
    if labels.dtype.kind == "f":
        missing = np.isnan(labels)
        if not (missing | (np.isfinite(labels) & (labels == np.rint(labels)))).all():
            raise InputError(f"the labels in {where} must be whole numbers or names")
        labels = np.where(missing, "", np.nan_to_num(labels).astype(np.int64).astype(str))
    return [class_name(label) for label in _as_text(labels)]


def _as_text(values: Array) -> list[str]:
    if values.dtype.kind == "S":
        return [value.decode(errors="backslashreplace") for value in values.tolist()]
    return [str(value) for value in values.astype(str).tolist()]
