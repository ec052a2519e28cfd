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

from graphattn.data.collection import ArrayImages, Images
from graphattn.data.dataset import SPLITS, Dataset, class_name, listed, number_classes
from graphattn.errors import InputError

Array = NDArray[Any]

_IDX_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(?:\.gz)?")
_NPZ_KEYS = {"x": "images", "images": "images", "y": "labels", "labels": "labels"}


def read_npz(path: Path) -> Dataset:
    """Read `x_train`, `y_train` and so on, or `train_images`, or just `x` and `y`."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged or is not an .npz file")
    parts: dict[str, dict[str, Array]] = {}
    try:
        with np.load(path, allow_pickle=False) as file:
            keys = list(file)
            for key in keys:
                words = key.lower().split("_")
                roles = [_NPZ_KEYS[word] for word in words if word in _NPZ_KEYS]
                splits = [SPLITS[word] for word in words if word in SPLITS]
                if len(roles) == 1 and len(words) == 1 + len(splits):
                    parts.setdefault(splits[0] if splits else "train", {})[roles[0]] = file[key]
            names = file["classes"].astype(str).ravel().tolist() if "classes" in keys else None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}. It must hold plain arrays") from None
    if not parts:
        raise InputError(f"{path} needs x_train and y_train, or x and y; it has {listed(keys)}")
    return from_arrays(str(path.resolve()), parts, names)


def find_idx(folder: Path) -> dict[str, dict[str, Path]]:
    """The IDX files in `folder`, by split and by role."""
    found: dict[str, dict[str, Path]] = {}
    for path in sorted(folder.glob("*ubyte*")):
        if path.is_file() and path.name[0] != "." and (match := _IDX_NAME.fullmatch(path.name)):
            found.setdefault(SPLITS.get(match[1], "test"), {}).setdefault(match[2], path)
    return found


def read_idx(folder: Path, names: Sequence[str] | None = None) -> Dataset:
    """Read a folder of IDX files, gzipped or not."""
    parts = {
        split: {role: _idx_array(path) for role, path in files.items()}
        for split, files in find_idx(folder).items()
    }
    return from_arrays(str(folder.resolve()), parts, names)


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
        for role in {"images", "labels"} - arrays.keys():
            raise InputError(f"{where} has no {role}")
        pixels[split] = _as_pixels(arrays["images"], where)
        given[split] = _as_labels(arrays["labels"], where)
        if len(pixels[split]) != len(given[split]):
            counts = f"{len(pixels[split]):,} images but {len(given[split]):,} labels"
            raise InputError(f"{where} has {counts}")

    classes, labels = number_classes(given)
    if names is not None and not set(classes) <= set(names):
        if wrong := [n for n in classes if not n.isdecimal() or int(n) >= len(names)]:
            raise InputError(f"{source} names {len(names)} classes but has labels {listed(wrong)}")
        classes = tuple(class_name(names[int(number)]) for number in classes)
        if len(set(classes)) < len(classes):
            raise InputError(f"{source} gives two classes the same name: {listed(classes)}")
    splits: dict[str, Images] = {name: ArrayImages(pixels[name], labels[name]) for name in parts}
    return Dataset(source, classes, splits)


def _as_pixels(images: Array, where: str) -> Array:
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[3] not in (1, 3) and shape[1] in (1, 3):
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        raise InputError(
            f"the images in {where} must be (count, height, width), with 1 or 3 channels "
            f"last or second if at all, got shape {shape}"
        )
    if images.dtype != np.uint8:
        if images.dtype.kind not in "buif":
            raise InputError(f"the images in {where} must be numbers, got {images.dtype}")
        low, high = float(images.min()), float(images.max())
        tops = (1, 255, 65535) if images.dtype == np.uint16 else (1, 255)
        if not 0 <= low <= high <= tops[-1]:
            raise InputError(
                f"the pixels in {where} must run from 0 to 1 or 0 to 255, not yet normalised; "
                f"got {low:g} to {high:g}"
            )
        white = next(top for top in tops if high <= top)
        images = np.rint(images * np.float32(255 / white)).astype(np.uint8)
    return np.ascontiguousarray(images)


def _as_labels(labels: Array, where: str) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"{where} must have one label an image, got shape {labels.shape}")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == np.rint(labels))).all():
            raise InputError(f"the labels in {where} must be whole numbers or names")
        labels = labels.astype(np.int64)
    return [class_name(label) for label in labels.astype(str).tolist()]
