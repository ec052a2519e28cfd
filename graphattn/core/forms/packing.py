"""Blocks as the lists that a CPU kernel walks. Tiles are such as they stand; a mask is cut here."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms.masks import row_lengths, signs, window_of
from graphattn.core.forms.runs import bounds_of, pieces_of

MOST_QUERIES = 64
"""A key's bits in one block are one integer."""
_COST_OF_A_PAIR = {16: 1.11, 32: 1.03, 64: 1.0}
"""By the queries in a block: smaller ones skip more pairs, but reuse each key less."""
_ROWS_OF_A_PATCH = 4


class Packed(NamedTuple):
    queries: Tensor
    """`(blocks, cells)`, with −1 in absent cells. Each query is in one block."""
    lengths: Tensor
    """`(batch or 1, heads or 1, blocks)`: how many keys each block has."""
    starts: Tensor
    """For each of those and one more: its first entry in the following lists."""
    keys: Tensor
    """Each entry's key, or −1; with `stops`, the first of a run of keys."""
    stops: Tensor | None = None
    bits: Tensor | None = None
    """With `stops`: which of the block's queries attend to that run."""
    gaps: bool = False
    """Whether some query has none of those bits."""

    def pairs(self) -> int:
        """How many pairs a kernel computes."""
        return int(self.lengths.sum()) * self.queries.shape[1]


def of_table(queries: Tensor, keys: Tensor) -> Packed:
    """`keys` is `(blocks, cells)`, or that after `(batch or 1, heads or 1)`."""
    keys = keys if keys.ndim == 4 else keys[None, None]
    starts = torch.arange(math.prod(keys.shape[:3]) + 1, device=keys.device) * keys.shape[3]
    lengths = keys.new_full(keys.shape[:3], keys.shape[3])
    return Packed(queries.contiguous(), lengths, starts, keys.contiguous().flatten())


def of_edges(starts: Tensor, keys: Tensor) -> Packed:
    """A block for each query of a sorted edge list."""
    queries = torch.arange(len(starts) - 1, device=starts.device)[:, None]
    return Packed(queries, starts.diff()[None, None], starts, keys.contiguous())


def of_all_pairs(queries: int, keys: int) -> Packed:
    bounds = torch.tensor([0, keys], device="cpu").expand(1, 1, queries, 2)
    return _of_bounds(bounds, _in_order(queries, MOST_QUERIES, bounds), gaps=False)


def of_mask(rows: Tensor, keys: int, fewest: int = 16, aligned: int = 1) -> Packed:
    """The cheapest blocks that a few tries find for a `Mask`'s rows.

    Args:
        rows: Bounds or booleans.
        keys: How many there are.
        fewest: The queries of the smallest block worth running.
        aligned: List keys only in whole groups of so many, from a multiple of it.
    """
    rows = rows if rows.ndim == 4 else rows[None, None]
    if rows.dtype != torch.bool and aligned > 1:
        rows = window_of(rows, 0, keys)
    if rows.dtype == torch.bool:
        bounds = None if aligned > 1 else bounds_of(pieces_of(rows))
        if bounds is None:
            return _of_matrix(rows, fewest, aligned)
        rows = bounds
    lengths = row_lengths(rows)
    edges, count, gaps = int(lengths.sum()), rows.shape[2], not lengths.all()
    best = _of_bounds(rows, _in_order(count, fewest, rows), gaps)
    if 4 * best.pairs() > 5 * edges:
        if width := _grid_width(rows):
            patches = _of_bounds(rows, _in_patches(count, fewest, width, rows), gaps)
            return min(best, patches, key=Packed.pairs)
        return best
    # Neighbouring rows are alike, and each further query of a block adds about one key.
    mean = edges / max(lengths.numel(), 1)
    size = min(_COST_OF_A_PAIR, key=lambda size: (mean + size) * _COST_OF_A_PAIR[size])
    if size <= fewest:
        return best
    return min(best, _of_bounds(rows, _in_order(count, size, rows), gaps), key=_cost)


def _cost(blocks: Packed) -> float:
    return blocks.pairs() * _COST_OF_A_PAIR[blocks.queries.shape[1]]


def _in_order(count: int, size: int, like: Tensor) -> Tensor:
    queries = torch.arange(count, device=like.device)
    return F.pad(queries, (0, -count % size), value=-1).view(-1, size)


def _in_patches(count: int, size: int, width: int, like: Tensor) -> Tensor:
    """Blocks that are rectangles on a grid of `width` columns."""
    tall, wide = _ROWS_OF_A_PATCH, size // _ROWS_OF_A_PATCH
    grid = _in_order(count, width, like)
    grid = F.pad(grid, (0, -width % wide, 0, -len(grid) % tall), value=-1)
    return grid.view(len(grid) // tall, tall, -1, wide).transpose(1, 2).reshape(-1, size)


def _grid_width(bounds: Tensor) -> int:
    """The usual distance between the runs of a few rows; on a grid, that is its width. Or 0."""
    some = bounds[:1, :1, :: bounds.shape[2] // 7 | 1]
    first, stop = some[..., ::2], some[..., 1::2]
    real = stop > first
    distances = (first + stop).diff()[real[..., 1:] & real[..., :-1]] // 2
    return int(distances.mode().values) if len(distances) else 0


def _of_bounds(bounds: Tensor, queries: Tensor, gaps: bool) -> Packed:
    """A query's bit goes on and off at its bounds, so between any two of a block none changes."""
    own = F.pad(bounds, (0, 0, 0, 1))[:, :, queries].flatten(3)
    bit = 1 << torch.arange(queries.shape[1], device=bounds.device)
    places, order = own.sort(dim=3)
    bits = (bit[:, None] * signs(bounds)).flatten()[order].cumsum(3)[..., :-1]
    first, stop = places[..., :-1], places[..., 1:]
    return _listed(queries, first, stop, bits, (bits != 0) & (stop > first), gaps)


def _of_matrix(matrix: Tensor, fewest: int, aligned: int) -> Packed:
    """An entry for each key that any of a block's queries attends to."""
    batch, heads, count, keys = matrix.shape
    size = MOST_QUERIES if 8 * int(matrix.count_nonzero()) > matrix.numel() else fewest
    padded = F.pad(matrix, (0, -keys % max(aligned, 8), 0, -count % size)).contiguous()
    # Eight keys at a time, put the booleans of eight queries into one byte each.
    words = padded.view(torch.int64).unflatten(2, (-1, size // 8, 8))
    eights = (words << torch.arange(8, device=matrix.device)[:, None]).sum(4).view(torch.uint8)
    bits = F.pad(eights.transpose(3, 4), (0, 8 - size // 8)).contiguous().view(torch.int64)[..., 0]
    kept = (bits != 0).unflatten(3, (-1, aligned)).any(4).repeat_interleave(aligned, dim=3)
    first = torch.arange(keys, device=matrix.device).expand(batch, heads, bits.shape[2], -1)
    queries, gaps = _in_order(count, size, matrix), not matrix.any(3).all()
    return _listed(queries, first, first + 1, bits[..., :keys], kept[..., :keys], gaps)


def _listed(
    queries: Tensor, first: Tensor, stop: Tensor, bits: Tensor, kept: Tensor, gaps: bool
) -> Packed:
    starts = F.pad(kept.sum(3).flatten().cumsum(0), (1, 0))
    lengths, entries = ((stop - first) * kept).sum(3), kept.flatten().nonzero()[:, 0]
    first, stop, bits = (x.take(entries) for x in (first, stop, bits))
    return Packed(queries, lengths, starts, first, stop, bits, gaps)
