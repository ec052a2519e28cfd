"""Finding the header of a table of images, and what its columns hold."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from graphattn.errors import InputError
from graphattn.support.text import read_text
from graphattn.vision.data.dataset import listed
from graphattn.vision.data.listing import is_image_name

# Headers in lower case with only their letters. A column that matches earlier wins.
COLUMNS = {
    "path": (
        "path",
        "filepath|imagepath|file|filename|image|imagename|img",
        "(img|image|file|rel|relative|full)(file)?(path|name|file)s?|paths|files|images|fname",
        "(img|image|file)id|idcode",
        "name",
        "id",
    ),
    "label": (
        "label",
        "labels|class|classname|category|target",
        "(label|category|target)names?|classlabel|classes",
        "(label|class|category|target)(id|idx|index)",
    ),
    "split": ("split", "subset|set", "partition"),
}
_LINES_ABOVE_HEADER = 30

Row = tuple[int, list[str]]


class Table(NamedTuple):
    """`columns` has the place of the path and, if they are named, of the label and split."""

    header: list[str]
    columns: dict[str, int]
    rows: list[Row]
    notes: list[str]


def parse_table(path: Path) -> Table:
    """The rows below the header, each with its line number and as wide as the header."""
    text = read_text(path)
    delimiter, start, header, columns = _layout(path, text)
    rows, skipped = [], []
    for line, cells in _rows(path, text, delimiter, len(header)):
        if line < start or _is_comment(cells):
            skipped += [line] * (cells != header)
        elif any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more than {len(header)} fields; "
                f"put quotes around a name that contains {delimiter!r}"
            )
        elif cells != header:
            rows.append((line, (cells + [""] * len(header))[: len(header)]))
    notes = [f"Skipping {numbered(skipped)} of {path} as a title or comment."] if skipped else []
    return Table(header, columns, rows, notes)


def numbered(lines: list[int], most: int = 5) -> str:
    """Line numbers for a message."""
    more = f" and {len(lines) - most:,} more" if len(lines) > most else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:most]))}{more}"


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(is_image_name, cells))


def _rows(path: Path, text: str, delimiter: str, width: int = 0) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if delimiter == " " and width == 2:  # such lists do not quote a name with spaces
                cells = _path_and_label(cells)
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line} is not CSV: {error}") from None


def _path_and_label(words: list[str]) -> list[str]:
    words = list(filter(None, words))
    return [" ".join(words[:-1]), words[-1]] if words[2:] and is_image_name(words[-2]) else words


def _layout(path: Path, text: str) -> tuple[str, int, list[str], dict[str, int]]:
    """The delimiter, the first line of data, the header and the column of each role."""
    heads = list(_heads(path, text))
    named = []
    for delimiter, line, cells in heads:
        matches = {role: _matching(cells, names) for role, names in COLUMNS.items()}
        # A title's words are not a header, so one with spaces may hold nothing else.
        sentence = delimiter == " " and sum(map(len, matches.values())) < len(cells)
        if matches["path"] and not sentence and not any(map(is_image_name, cells)):
            named.append((delimiter, line, cells, matches))
    labelled = [head for head in named if head[3]["label"]]
    if not labelled and (plain := _without_header(heads)):
        return *plain, ["path", "label"], {"path": 0, "label": 1}
    for delimiter, line, cells, matches in labelled or named:
        for role, places in matches.items():
            if places[1:]:
                twins = listed([cells[column] for column in places])
                raise InputError(f"{path}: {twins} could each be the {role}; rename one")
        return delimiter, line + 1, cells, {role: at[0] for role, at in matches.items() if at}
    first = text.strip().partition("\n")[0][:80]
    raise InputError(f"{path} needs a header with the columns path and label; it starts {first!r}")


def _without_header(heads: list[tuple[str, int, list[str]]]) -> tuple[str, int] | None:
    """The delimiter and the first line, if no row of two fields comes before a path and a label."""
    seen = set()
    for delimiter, line, cells in heads:
        filled = _path_and_label(cells) if delimiter == " " else [*filter(None, cells)]
        if len(filled) == 2 and is_image_name(filled[0]):
            return None if delimiter in seen else (delimiter, line)
        if filled[1:]:
            seen.add(delimiter)
    return None


def _heads(path: Path, text: str) -> Iterator[tuple[str, int, list[str]]]:
    """The first lines as cells. Each is sniffed with the next and alone, since a title misleads."""
    filled = ((n, line) for n, line in enumerate(io.StringIO(text), 1) if re.search(r"\w", line))
    lines = list(islice(filled, _LINES_ABOVE_HEADER))
    for place, (number, line) in enumerate(lines):
        for count, delimiters in ((2, ",;\t|"), (1, ",;\t|"), (1, " ")):
            with suppress(csv.Error):
                # The sniffer takes an apostrophe for a quote, and is slow on a long line.
                sample = "".join(each for _, each in lines[place : place + count])
                sample = re.sub("[\"']", "", sample[:4000])
                delimiter = csv.Sniffer().sniff(sample, delimiters).delimiter
                for _, cells in _rows(path, line, delimiter):
                    if not _is_comment(cells):
                        yield delimiter, number, cells


def _matching(cells: list[str], patterns: tuple[str, ...]) -> list[int]:
    plain = [re.sub(r"[\s_.-]", "", cell.lower()) for cell in cells]
    for pattern in patterns:
        if found := [column for column, cell in enumerate(plain) if re.fullmatch(pattern, cell)]:
            return found
    return []
