"""ASCII art: one character a cell, a line a row, and a blank line between the slices of 3-D art."""

from collections.abc import Iterable, Mapping

from graphattn.errors import InputError
from graphattn.patterns.limits import check_box, check_ndim

Cell = tuple[int, ...]
Line = tuple[int, str]
"""A line of art with its number, from 1."""

EMPTY = "."


def numbered_lines(art: str) -> list[Line]:
    if not isinstance(art, str):
        raise InputError(f"ASCII art must be a string, got {type(art).__name__}")
    return list(enumerate(art.removeprefix("\ufeff").splitlines(), start=1))


def parse(lines: Iterable[Line], legend: Mapping[str, str], ndim: int) -> dict[Cell, str]:
    """The mark of each cell that is not empty. `legend` explains each mark, for messages."""
    check_ndim(ndim)
    slices: list[list[Line]] = [[]]
    for number, line in lines:
        if row := _row(number, line, legend):
            slices[-1].append((number, row))
        elif ndim == 3:
            slices.append([])
    slices = [rows for rows in slices if rows]
    if slices:
        _check_rectangular(slices, ndim)
    return {
        (depth, height, width)[-ndim:]: mark
        for depth, rows in enumerate(slices)
        for height, (_, row) in enumerate(rows)
        for width, mark in enumerate(row)
        if mark != EMPTY
    }


def _row(number: int, line: str, legend: Mapping[str, str]) -> str:
    for column, mark in enumerate(line, start=1):
        if not (mark.isspace() or mark == EMPTY or mark in legend):
            known = ", ".join(f"{key!r} ({meaning})" for key, meaning in legend.items())
            raise InputError(
                f"unknown character {mark!r} at line {number}, column {column}; "
                f"use {known} or {EMPTY!r} (empty)"
            )
    return "".join(line.split())


def _check_rectangular(slices: list[list[Line]], ndim: int) -> None:
    first_number, first_row = slices[0][0]
    if ndim == 1 and len(slices[0]) > 1:
        raise InputError(f"1-D art is one line, got {len(slices[0])} lines")
    for rows in slices:
        if len(rows) != len(slices[0]):
            raise InputError(
                f"ragged art: the slice at line {rows[0][0]} has {len(rows)} rows "
                f"but the first has {len(slices[0])}"
            )
        for number, row in rows:
            if len(row) != len(first_row):
                raise InputError(
                    f"ragged art: line {number} has {len(row)} cells but line {first_number} has "
                    f"{len(first_row)}; write {EMPTY!r} for an empty cell"
                )
    check_box((len(slices), len(slices[0]), len(first_row)))


def draw(marks: Mapping[Cell, str], frame: Iterable[Cell] | None = None) -> str:
    """The art that `parse` reads back, over the bounding box of `frame` or else of the marks."""
    cells = list(marks if frame is None else frame)
    if not cells:
        return EMPTY
    ndim = len(cells[0])
    spans = [range(min(axis), max(axis) + 1) for axis in zip(*cells, strict=True)]
    depths, rows, columns = [range(1)] * (3 - ndim) + spans
    return "\n\n".join(
        "\n".join(" ".join(marks.get((d, r, c)[-ndim:], EMPTY) for c in columns) for r in rows)
        for d in depths
    )
