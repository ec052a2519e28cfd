"""Data sets that are a table of images and labels, as spreadsheets and competitions save it."""

import os
from pathlib import Path

from graphattn.errors import InputError, check_choice, counted
from graphattn.vision.data.collection import FileImages, Images, pack_paths
from graphattn.vision.data.dataset import (
    SPLITS,
    Dataset,
    class_name,
    listed,
    number_classes,
    plain_number,
    split_in,
    words_in,
)
from graphattn.vision.data.labels import tidy_labels
from graphattn.vision.data.layout import Table, numbered, parse_table
from graphattn.vision.data.listing import images_under, is_image_name

_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_table(path: Path) -> Dataset:
    """List the images, which lie beside the table or below it. None is opened."""
    table = parse_table(path)
    if not table.rows:
        raise InputError(f"{path} has a header but lists no images")
    files = [file.replace("\\", "/") for file in _column(path, table, "path")]
    splits, labels = _splits(path, table), _labels(path, table)
    used = {*table.columns.values()}
    if unused := [name for at, name in enumerate(table.header) if name and at not in used]:
        table.notes.append(f"Not using the columns {listed(unused)} of {path}.")

    given: dict[str, list[tuple[int, str, str]]] = {}
    for (line, _), file, label, split in zip(table.rows, files, labels, splits, strict=True):
        given.setdefault(split, []).append((line, file, class_name(label)))
    tidy, notes = tidy_labels({split: [row[2] for row in rows] for split, rows in given.items()})
    found: dict[str, tuple[str, str, int]] = {}
    unlabelled, absent, repeated = [], [], []
    for split, rows in given.items():
        labelled = {row[0]: row[1] for row, label in zip(rows, tidy[split], strict=True) if label}
        located = _locate(path, split, labelled, notes) if labelled else {}
        for (line, _, _), label in zip(rows, tidy[split], strict=True):
            if not label:
                unlabelled.append(line)
            elif not (file := located.get(line, "")):
                absent.append(line)
            elif (first := found.setdefault(file, (split, label, line)))[:2] != (split, label):
                raise InputError(
                    f"{path}, line {line}: {file} has another label or split on line {first[2]}"
                )
            elif first[2] != line:
                repeated.append(line)
    if not found:
        raise InputError(f"{path} gives no image a label")
    left_out = {"without a label": unlabelled, "without an image": absent, "seen before": repeated}
    for why, lines in left_out.items():
        if lines:
            count = counted(len(lines), "row")
            notes.append(f"Leaving out {count} {why}: {numbered(sorted(lines))} of {path}.")

    paths: dict[str, list[str]] = {}
    names: dict[str, list[str]] = {}
    for file, (split, label, _) in found.items():
        paths.setdefault(split, []).append(file)
        names.setdefault(split, []).append(label)
    classes, numbers = number_classes(names)
    root = path.absolute().parent
    images: dict[str, Images] = {
        split: FileImages(pack_paths(paths[split]), numbers[split], root) for split in paths
    }
    return Dataset(str(path.absolute()), classes, images, notes=(*table.notes, *notes))


def _column(path: Path, table: Table, role: str) -> list[str]:
    values = [cells[table.columns[role]] for _, cells in table.rows]
    for (line, _), value in zip(table.rows, values, strict=True):
        if not value and role != "label":
            raise InputError(f"{path}, line {line} has no {role}")
        if "\n" in value:
            raise InputError(
                f"{path}, line {line}: the {role} runs over several lines; is a quote open?"
            )
    return values


def _spare(table: Table) -> dict[int, list[str]]:
    """The values of each named column that has no role yet."""
    places = [at for at, name in enumerate(table.header) if name]
    spare = [at for at in places if at not in table.columns.values()]
    return {at: [cells[at] for _, cells in table.rows] for at in spare}


def _splits(path: Path, table: Table) -> list[str]:
    """From the column so named, or one that names splits, or a switch such as `is_valid`."""
    found = {}
    for at, values in ({} if "split" in table.columns else _spare(table)).items():
        name, distinct = table.header[at], {value.lower() for value in set(values)}
        # `train` alone may be the vehicle's column among one-hot labels.
        switch = split_in(name) if "label" in table.columns or "is" in words_in(name) else None
        if switch and distinct <= _TRUTH.keys():
            other = "test" if switch == "train" else "train"
            found[at] = [switch if _TRUTH[value.lower()] else other for value in values]
        elif len(distinct) < 10 and len({split_in(value) for value in set(values)} - {None}) > 1:
            found[at] = values
    if len(found) > 1:
        twins = listed([table.header[at] for at in found])
        raise InputError(f"{path}: {twins} could each be the split; call one column split")
    if found:
        table.columns["split"], values = found.popitem()
        table.notes.append(f"Taking the splits from {table.header[table.columns['split']]!r}.")
    elif "split" in table.columns:
        values = _column(path, table, "split")
    else:
        return ["train"] * len(table.rows)
    meant = {value: split_in(value) or value for value in set(values)}
    for (line, _), value in zip(table.rows, values, strict=True):
        if meant[value] not in SPLITS:
            check_choice(f"split in {path}, line {line}:", value, SPLITS)
    return [meant[value] for value in values]


def _labels(path: Path, table: Table) -> list[str]:
    """From the column so named, or the only other one, or a column of 0 and 1 for each class."""
    spare = {} if "label" in table.columns else _spare(table)
    if len(spare) == 1:
        table.columns["label"] = at = spare.popitem()[0]
        table.notes.append(f"Taking the labels from {table.header[at]!r}.")
    if "label" in table.columns:
        return _column(path, table, "label")
    labels = []
    for line, cells in table.rows:
        marks = {at: _TRUTH.get(plain_number(cells[at]).lower() or "0") for at in spare}
        chosen = [table.header[at] for at, mark in marks.items() if mark]
        if not marks or None in marks.values():
            raise InputError(
                f"{path} needs a header with the columns path and label; "
                f"it has {listed(table.header)}"
            )
        if chosen[1:]:
            raise InputError(f"{path}, line {line} marks {listed(chosen)}; an image has one class")
        labels.append(chosen[0] if chosen else "")
    table.columns.update({f"class {at}": at for at in spare})
    return labels


def _locate(path: Path, split: str, rows: dict[int, str], notes: list[str]) -> dict[int, str]:
    """The file of each line of a split: as given if any is there, else found below the table."""
    root, files = path.absolute().parent, {*rows.values()}
    exists = os.path.isfile  # unlike Path's, it takes any text
    if not any(exists(root / file) for file in files):
        ids = {line: plain_number(file) for line, file in rows.items()}
        if found := _search(path, split, {*ids.values()}):
            folders = sorted({file.rpartition("/")[0] or "." for file in found.values()})
            notes.append(f"Found {len(found):,} of the {len(files):,} images in {listed(folders)}.")
            return {line: found[name] for line, name in ids.items() if name in found}
    for line, file in rows.items():
        if not is_image_name(file) and not exists(root / file):
            raise InputError(
                f"{path}, line {line}: {file!r} does not end like an image's name, as .jpg does, "
                f"and is not the id of one in {root} or below it"
            )
    return rows


def _search(path: Path, split: str, wanted: set[str]) -> dict[str, str]:
    """The image whose path ends in each of `wanted`, with or without its suffix."""
    root = path.absolute().parent
    matches: dict[str, list[str]] = {}
    for image in images_under(root):
        parts = Path(image).relative_to(root).parts
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        for file in wanted.intersection([*tails, *(tail.rpartition(".")[0] for tail in tails)]):
            matches.setdefault(file, []).append(tails[0])
    for file, images in matches.items():
        if images[1:]:  # train/1.png and test/1.png: then only this split's folder counts
            own = split_in(path.stem) if split == "train" and split_in(path.stem) else split
            kept = {
                name: [image for image in found if split_in(image.rpartition("/")[0]) == own]
                for name, found in matches.items()
            }
            if len(kept[file]) != 1 or any(found[1:] for found in kept.values()):
                raise InputError(f"{path}: {file!r} could be {listed(images)}; give whole paths")
            return {name: found[0] for name, found in kept.items() if found}
    return {name: found[0] for name, found in matches.items()}
