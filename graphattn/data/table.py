"""Data sets that are a CSV of image paths and labels, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from graphattn.data.collection import FileImages, Images, pack_paths
from graphattn.data.dataset import SPLITS, Dataset, class_name, listed, number_classes
from graphattn.data.folders import is_image_name
from graphattn.errors import InputError, check_choice
from graphattn.support.text import read_text

# Headers in lower case with only their letters. The first of each wins over the others.
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagename", "img"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set"),
}
_LINES_ABOVE_HEADER = 30

Row = tuple[int, list[str]]


def read_table(path: Path) -> Dataset:
    """List the images, whose paths are relative to the CSV. None is opened."""
    found: dict[str, tuple[str, str, int]] = {}
    for line, record in _records(path):
        where = f"{path}, line {line}"
        for role, value in record.items():
            if not value:
                raise InputError(f"{where} has no {role}")
            if "\n" in value:
                raise InputError(f"{where}: the {role} runs over several lines; is a quote open?")
        file, label = record["path"].replace("\\", "/"), class_name(record["label"])
        if not is_image_name(file):
            raise InputError(f"{where}: {file!r} does not end like an image's name, as .jpg does")
        split = record.get("split", "train").lower()
        check_choice(f"split in {where}:", split, SPLITS)
        first = found.setdefault(file, (SPLITS[split], label, line))
        if first[:2] != (SPLITS[split], label):
            raise InputError(f"{where}: {file} has another label or split on line {first[2]}")
    if not found:
        raise InputError(f"{path} has a header but lists no images")

    files: dict[str, list[str]] = {}
    names: dict[str, list[str]] = {}
    for file, (split, label, _) in found.items():
        files.setdefault(split, []).append(file)
        names.setdefault(split, []).append(label)
    classes, labels = number_classes(names)
    root = path.absolute().parent
    splits: dict[str, Images] = {
        split: FileImages(pack_paths(files[split]), labels[split], root) for split in files
    }
    alike: dict[str, list[str]] = {}
    for name in classes:
        alike.setdefault(name.casefold(), []).append(name)
    notes = [
        f"{listed(g)} differ only in case but are separate classes."
        for g in alike.values()
        if g[1:]
    ]
    return Dataset(str(path.absolute()), classes, splits, notes=tuple(notes))


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each line's number with its path, label and, if there is such a column, split."""
    text = read_text(path)
    delimiter, start, header, columns = _layout(path, text)
    for line, cells in _rows(path, text, delimiter):
        if line < start or cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more than {len(header)} fields; "
                f"put quotes around a name that contains {delimiter!r}"
            )
        cells += [""] * len(header)
        yield line, {role: cells[column] for role, column in columns.items()}


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("#") and not any(map(is_image_name, cells))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line} is not CSV: {error}") from None


def _layout(path: Path, text: str) -> tuple[str, int, list[str], dict[str, int]]:
    """The delimiter, the first line of data, the header and the column of each role."""
    heads = {d: list(islice(_rows(path, text, d), _LINES_ABOVE_HEADER)) for d in ",;\t|"}
    for delimiter, rows in heads.items():
        for line, cells in rows:
            matches = {role: _matching(cells, names) for role, names in COLUMNS.items()}
            if matches["path"] and matches["label"]:
                for role, found in matches.items():
                    if found[1:]:
                        twins = listed([cells[column] for column in found])
                        raise InputError(f"{path}: {twins} could each be the {role}; rename one")
                columns = {role: found[0] for role, found in matches.items() if found}
                return delimiter, line + 1, cells, columns
    for delimiter, rows in heads.items():
        if rows and len(rows[0][1]) == 2 and is_image_name(rows[0][1][0]):
            return delimiter, 1, ["path", "label"], {"path": 0, "label": 1}
    first = text.strip().partition("\n")[0][:80]
    raise InputError(f"{path} needs a header with the columns path and label; it starts {first!r}")


def _matching(cells: list[str], names: tuple[str, ...]) -> list[int]:
    plain = [re.sub(r"[\s_.-]", "", cell.lower()) for cell in cells]
    wanted = names[:1] if names[0] in plain else names
    return [column for column, cell in enumerate(plain) if cell in wanted]
