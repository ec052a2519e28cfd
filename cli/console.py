"""Printing. Results go to stdout, everything else to stderr, and users' text stays text."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from graphattn.support.printing import printable


def show(text: object = "") -> None:
    """Print a result."""
    print(printable(text), flush=True)


def tell(text: object = "") -> None:
    """Print progress, a warning or an error."""
    print(printable(text), file=sys.stderr, flush=True)


def show_json(value: object) -> None:
    """Print a result for another program."""
    print(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> None:
    """Print columns, never wrapped or cut. `align` has a `<` or `>` for each."""
    lines = [[printable(cell).replace("\n", r"\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for cell, width, side in zip(line, widths, align, strict=True):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if side == "<" else gap + cell)
        show("  ".join(cells).rstrip())


def quoted(word: object) -> str:
    """`word` as it must be typed in this system's shell."""
    return subprocess.list2cmdline([str(word)]) if os.name == "nt" else shlex.quote(str(word))
