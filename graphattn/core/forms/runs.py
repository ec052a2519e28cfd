"""Finding the runs of keys in a boolean mask, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

PAIRS_AT_ONCE = 2**20
_KEYS_A_BOUND = 8
"""A bound takes the memory of so many booleans."""

Piece = tuple[Tensor, Tensor]
"""Booleans `(batch or 1, heads or 1, some queries, columns)`, and the first key of each column,
followed by the number of keys. A column holds for all the keys up to the next one's.
"""


def pieces_of(matrix: Tensor) -> Iterator[Piece]:
    borders = torch.arange(matrix.shape[3] + 1, device=matrix.device)
    step = max(PAIRS_AT_ONCE // max(matrix[:, :, 0].numel(), 1), 1)
    return ((part, borders) for part in matrix.split(step, dim=2))


def compressed(pieces: Callable[[], Iterable[Piece]]) -> Tensor:
    """A `Mask`'s rows: the bounds of its runs, or booleans where those take less memory."""
    if (bounds := bounds_of(pieces())) is not None:
        return bounds
    parts = [part.repeat_interleave(borders.diff(), dim=3) for part, borders in pieces()]
    return torch.cat(parts, dim=2)


def bounds_of(pieces: Iterable[Piece]) -> Tensor | None:
    """`(batch, heads, queries, 2·runs)`, or None if there are too many runs."""
    found = []
    for part, borders in pieces:
        keys = int(borders[-1])
        columns = _changes(part.flatten(0, 2), max(keys // _KEYS_A_BOUND, 4))
        if columns is None:
            return None
        found.append(borders[columns].view(*part.shape[:3], -1))
    longest = max(bounds.shape[3] for bounds in found)
    return torch.cat([F.pad(x, (0, longest - x.shape[3]), value=keys) for x in found], dim=2)


def _changes(rows: Tensor, most: int) -> Tensor | None:
    """Where each row changes its value, as bounds; None if one does so more than `most` times."""
    count, columns = rows.shape
    changes = rows.new_zeros(count, 8 * math.ceil((columns + 1) / 8), dtype=torch.uint8)
    changes[:, :columns] = rows.view(torch.uint8)
    changes[:, 1 : columns + 1] ^= rows.view(torch.uint8)
    # Changes are rare, so look at eight columns at a time first.
    row, word = changes.view(torch.int64).nonzero(as_tuple=True)
    if len(row) > count * most:
        return None
    number, byte = changes.view(count, -1, 8)[row, word].nonzero(as_tuple=True)
    row, column = row[number], 8 * word[number] + byte
    counts = torch.bincount(row, minlength=count)
    if (longest := max(int(counts.max()), 2)) > most:
        return None
    used = torch.arange(longest, device=rows.device) < counts[:, None]
    return column.new_full((count, longest), columns).masked_scatter_(used, column)
