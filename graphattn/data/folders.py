"""Data sets that are one folder a class, with or without a level for the splits."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphattn.data.collection import FileImages, Images, pack_paths
from graphattn.data.dataset import SPLITS, Dataset, class_name, listed, number_classes
from graphattn.errors import InputError
from graphattn.images.reading import SUFFIXES

# Left by archivers, NAS indexers and Windows. Names that start with a dot are ignored as well.
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def _wanted(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def is_image_name(name: str) -> bool:
    """Whether a file name ends as an image's does."""
    return name[name.rfind(".") :].lower() in SUFFIXES


def images_under(folder: str | Path) -> Iterator[str]:
    """The image files at any depth, in the same order on every machine."""

    def fail(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = sorted(filter(_wanted, folders))
        for name in sorted(files):
            if _wanted(name) and is_image_name(name):
                yield os.path.join(parent, name)  # noqa: PTH118 (Path is slow for millions)


def _has_images(folder: Path) -> bool:
    return next(images_under(folder), None) is not None


def _contents(folder: Path) -> tuple[list[Path], int]:
    """The folders in `folder` that hold images, and how many images lie loose beside them."""
    with os.scandir(folder) as entries:
        found = sorted((entry.name, entry.is_dir()) for entry in entries if _wanted(entry.name))
    folders = [folder / name for name, is_folder in found if is_folder]
    loose = sum(is_image_name(name) for name, is_folder in found if not is_folder)
    return list(filter(_has_images, folders)), loose


def _find_splits(root: Path, notes: list[str]) -> dict[str, Path]:
    """A folder is a split if it is named like one and holds classes: `train` may be a vehicle."""
    folders, _ = _contents(root)
    splits: dict[str, Path] = {}
    for folder in folders:
        if (split := SPLITS.get(folder.name.lower())) and _contents(folder)[0]:
            if split in splits:
                raise InputError(f"{splits[split]} and {folder} are both the {split} split")
            splits[split] = folder
    if not splits:
        if len(folders) == 1 and _contents(folders[0])[0]:  # an archive's wrapping folder
            return _find_splits(folders[0], notes)
        if folders and all(folder.name.lower() in SPLITS for folder in folders):
            raise InputError(f"{folders[0]} needs a folder for each class, or a CSV of labels")
        return {"train": root}
    if others := [folder.name for folder in folders if folder not in splits.values()]:
        notes.append(f"Ignoring {listed(others)} in {root}: not a split with class folders.")
    return splits


def read_folders(root: Path) -> Dataset:
    """List the images. None is opened."""
    notes: list[str] = []
    names, paths = {}, {}
    root = root.resolve()
    start = len(str(root / "x")) - 1
    for split, parent in _find_splits(root, notes).items():
        folders, loose = _contents(parent)
        if not folders:
            found = f"{loose:,} images but no class folders" if loose else "no images"
            raise InputError(
                f"{parent} has {found}; put each class in a folder of its own, "
                "or give a CSV of paths and labels"
            )
        if loose:
            notes.append(f"Ignoring {loose:,} images that lie in {parent} outside a class folder.")
        names[split] = [class_name(folder.name) for folder in folders]
        paths[split] = [pack_paths(path[start:] for path in images_under(f)) for f in folders]

    classes, numbers = number_classes(names)
    splits: dict[str, Images] = {
        split: FileImages(np.concatenate(files), numbers[split].repeat([*map(len, files)]), root)
        for split, files in paths.items()
    }
    return Dataset(str(root), classes, splits, notes=tuple(notes))
