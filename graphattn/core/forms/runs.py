"""Finding the runs of keys in a boolean mask, a few rows at a time."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

PAIRS_AT_ONCE = 2**19
_KEYS_A_BOUND = 8
"""A bound takes the memory of so many booleans."""

Rows = Callable[[slice], tuple[int, Tensor]]
"""For some queries: a first key, and `(batch or 1, heads or 1, queries, some keys)` from it on.

The keys before and after those are no edges.
"""


def compressed(rows: Rows, shape: tuple[int, int, int, int], step: int = 0) -> Tensor:
    """A `Mask`'s rows: the bounds of its runs, or booleans where those take less memory."""
    if (bounds := bounds_of(rows, shape, step)) is not None:
        return bounds
    parts = []
    for queries in _slices(shape, step):
        first, part = rows(queries)
        parts.append(F.pad(part, (first, shape[3] - first - part.shape[3])))
    return torch.cat(parts, dim=2)


def bounds_of(rows: Rows, shape: tuple[int, int, int, int], step: int = 0) -> Tensor | None:
    """`(batch, heads, queries, 2·runs)`, or None if there are too many runs."""
    most, found = max(shape[3] // _KEYS_A_BOUND, 4), []
    for queries in _slices(shape, step):
        first, part = rows(queries)
        bounds = _changes(part.flatten(0, 2), most)
        if bounds is None:
            return None
        found.append(first + bounds.view(*part.shape[:3], -1))
    longest = max(bounds.shape[3] for bounds in found)
    return torch.cat([F.pad(x, (0, longest - x.shape[3]), value=shape[3]) for x in found], dim=2)


def _slices(shape: tuple[int, int, int, int], step: int) -> list[slice]:
    batch, heads, queries, keys = shape
    step = step or max(PAIRS_AT_ONCE // max(batch * heads * keys, 1), 1)
    return [slice(first, min(first + step, queries)) for first in range(0, queries, step)]


def _changes(rows: Tensor, most: int) -> Tensor | None:
    """Where each row changes its value, as bounds; None if one does so more than `most` times."""
    count, keys = rows.shape
    changes = rows.new_zeros(count, 8 * math.ceil((keys + 1) / 8), dtype=torch.uint8)
    changes[:, :keys] = rows
    changes[:, 1 : keys + 1] ^= rows.view(torch.uint8)
    # Changes are rare, so look at eight keys at a time first.
    row, word = changes.view(torch.int64).nonzero(as_tuple=True)
    if len(row) > count * most // 2:
        return None
    number, byte = changes.view(count, -1, 8)[row, word].nonzero(as_tuple=True)
    row, key = row[number], 8 * word[number] + byte
    rank = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    if (longest := int(F.pad(rank, (1, 0), value=1).max()) + 1) > most:
        return None
    return key.new_full((count, longest), keys).index_put_((row, rank), key)
