"""Data sets that are one folder a class, with or without a level for the splits."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphattn.errors import InputError, counted
from graphattn.vision.data.collection import FileImages, Images, pack_paths
from graphattn.vision.data.dataset import (
    SPLITS,
    Dataset,
    class_name,
    listed,
    number_classes,
    split_in,
)
from graphattn.vision.data.listing import Walker, images_under, is_image_name, is_run, wanted


class Contents(NamedTuple):
    """What is directly in a folder: folders with images, the names of others, and loose images."""

    folders: list[Path]
    others: list[str]
    loose: int


def _contents(folder: Path) -> Contents:
    with os.scandir(folder) as entries:
        found = sorted((entry.name, entry.is_dir()) for entry in entries if wanted(entry.name))
    inner = [folder / name for name, is_folder in found if is_folder]
    real = folder.resolve()
    folders = [
        each
        for each in inner
        if not (each.is_symlink() and real.is_relative_to(each.resolve()))
        and not is_run(each)
        and any(images_under(each))
    ]
    broken = [
        name for name, _ in found if not is_image_name(name) and _leads_nowhere(folder / name)
    ]
    others = [each.name for each in sorted({*inner} - {*folders})] + broken
    return Contents(folders, others, sum(is_image_name(n) for n, deep in found if not deep))


def _leads_nowhere(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def _note_the_rest(folder: Path, contents: Contents, notes: list[str]) -> None:
    if contents.others:
        notes.append(f"Ignoring {listed(contents.others)} in {folder}: no images to learn from.")
    if contents.loose:
        count = counted(contents.loose, "image")
        notes.append(f"Ignoring {count} in {folder} outside a class folder.")


def _unwrapped(folder: Path, split: str) -> Path:
    """`train/train` or `train/images`, if that is all there is in `train`."""
    inner, _, loose = _contents(folder)
    if len(inner) == 1 and not loose:
        name = inner[0].name
        if split_in(name) == split or name.lower() in ("images", "data"):
            return _unwrapped(inner[0], split)
    return folder


def _splits_among(folders: list[Path]) -> dict[str, Path]:
    """A folder is a split if it is named like one and holds classes: `train` may be a vehicle.

    A name such as `seg_train` counts where none is plainly `train`, if the splits share a class.
    """
    plain = {f: SPLITS[f.name.lower()] for f in folders if f.name.lower() in SPLITS}
    named = {f: split for f in folders if (split := split_in(f.name))}
    classes = {f: {c.name for c in _contents(_unwrapped(f, named[f])).folders} for f in named}
    chosen = {f: split for f, split in plain.items() if classes[f]}
    trains = [f for f in named if named[f] == "train" and classes[f]]
    if trains and "train" not in chosen.values():
        kin = {f: named[f] for f in named if classes[f] & classes[trains[0]]}
        if len({*kin.values()}) > 1 or (len(named) == len(folders) and len({*named.values()}) > 1):
            chosen |= kin
    splits: dict[str, Path] = {}
    for folder, split in chosen.items():
        if splits.setdefault(split, folder) != folder:
            raise InputError(f"{splits[split]} and {folder} are both the {split} split")
    kinds = {*named.values()}
    flat = len(plain) == len(folders) or (len(named) == len(folders) and {"train"} < kinds)
    if folders and flat and not splits:
        raise InputError(
            f"{folders[0]} needs a folder for each class, {_or_table(folders[0].parent)}"
        )
    return splits


def _or_table(folder: Path) -> str:
    tables = sorted(str(path) for path in folder.glob("*.[ct]sv") if wanted(path.name))
    return "or give a CSV of paths and labels" + (f", such as {listed(tables)}" if tables else "")


def _find_splits(root: Path, notes: list[str]) -> dict[str, Path]:
    """The folder that holds each split's classes."""
    contents = _contents(root)
    folders = contents.folders
    splits = _splits_among(folders)
    wrapped = len(folders) == 1 and _contents(folders[0]).folders  # as an archive does it
    if not splits and not wrapped:
        return {"train": root}
    _note_the_rest(root, contents, notes)
    if not splits:
        return _find_splits(folders[0], notes)
    tops = {split: _unwrapped(folder, split) for split, folder in splits.items()}
    others = [folder.name for folder in folders if folder not in splits.values()]
    inner = [folder.name for top in tops.values() for folder in _contents(top).folders]
    confirmed = len(set(inner)) < len(inner)  # two splits share a class
    rivals = [name for name in others if not _is_unlabelled_split(root / name)]
    if rivals and not confirmed:
        split = splits.get("train") or next(iter(splits.values()))
        raise InputError(
            f"in {root}, {split.name!r} may be a class beside {listed(rivals)}, or a split with "
            f"the classes {listed(inner)}. If it is a class, rename it; if not, give {split}"
        )
    if others:
        notes.append(
            f"Ignoring {listed(others)} in {root}: not train, val or test with class folders."
        )
    return tops


def _is_unlabelled_split(folder: Path) -> bool:
    split = split_in(folder.name)
    return (
        split is not None and split != "train" and not _contents(_unwrapped(folder, split)).folders
    )


def _classes(parent: Path, notes: list[str]) -> list[Path]:
    contents = _contents(parent)
    if not contents.folders:
        found = f"{contents.loose:,} images but no class folders" if contents.loose else "no images"
        raise InputError(
            f"{parent} has {found}; put each class in a folder of its own, {_or_table(parent)}"
        )
    _note_the_rest(parent, contents, notes)
    owners: dict[Path, Path] = {}
    for folder in sorted(contents.folders, key=Path.is_symlink):
        if (owner := owners.setdefault(folder.resolve(), folder)) != folder:
            notes.append(f"Ignoring {folder}: it is the same folder as {owner}.")
    folders = [folder for folder in contents.folders if owners[folder.resolve()] == folder]
    first, second = ([f.name for f in _contents(each).folders] for each in (folders * 2)[:2])
    if folders[1:] and first[1:] and first == second:
        notes.append(
            f"The classes are {listed([f.name for f in folders])}, although {listed(first)} lie "
            "within them. If those are the classes, call the outer folders train, val and test."
        )
    return folders


def read_folders(root: Path) -> Dataset:
    """List the images. None is opened."""
    notes: list[str] = []
    root = root.resolve()
    start = len(str(root / "x")) - 1
    found = {split: _classes(top, notes) for split, top in _find_splits(root, notes).items()}
    walker = Walker(folder for folders in found.values() for folder in folders)
    classes, numbers = number_classes({s: [class_name(f.name) for f in found[s]] for s in found})
    splits: dict[str, Images] = {}
    for split, folders in found.items():
        files = [pack_paths(path[start:] for path in walker.images(f)) for f in folders]
        labels = numbers[split].repeat([*map(len, files)])
        splits[split] = FileImages(np.concatenate(files), labels, root)
    for passed, noun, why in (
        (walker.files, "file", "not named like images"),
        (walker.folders, "folder", "of runs, or reached before"),
    ):
        if passed:
            some = listed([path[start:] for path in passed], 3)
            notes.append(f"Ignoring {counted(len(passed), noun)} {why}: {some}.")
    return Dataset(str(root), classes, splits, notes=tuple(notes))
