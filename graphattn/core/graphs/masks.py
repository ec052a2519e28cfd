"""Checking the masks that users give: as a function, as ranges of keys or as a matrix."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import packing, runs
from graphattn.core.forms.base import Form
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.masks import Mask, row_lengths
from graphattn.core.scores import intervals
from graphattn.core.scores.traced import Traced, naming_faults, on_grid
from graphattn.core.scores.tracing import trace_mask
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.private import all_true, uncompiled_on_old_torch
from graphattn.core.tensors.tracing import is_eager, is_exporting
from graphattn.errors import InputError, check_count

Shape = tuple[int, int, int, int]

MOST_TRACED_PAIRS = 2**26
"""Up to here `torch.compile` makes a mask as a matrix. Above, its graph breaks to find the runs."""

_BLOCK = 256
"""So many queries are evaluated together."""
_MOST_PAIRS_AN_EDGE = 5
"""A shared mask whose blocks would hold more runs faster as an edge list."""


@uncompiled_on_old_torch
def function_form(
    mask_mod: Any, sensors: int, updates: int, batch: int | None, heads: int | None
) -> Form:
    traced = trace_mask(mask_mod)
    planes = []
    for argument, (letter, name, count) in enumerate(
        [("b", "batch", batch), ("h", "heads", heads)]
    ):
        if count is None and traced.reads(argument):
            raise InputError(f"mask_mod reads {letter}, so from_mask needs {name}=")
        count = 1 if count is None else check_count(name, count)
        planes.append(count if traced.reads(argument) else 1)
    shape = planes[0], planes[1], updates, sensors
    if not torch.compiler.is_compiling():
        return _searched(traced, shape)
    if math.prod(shape) > MOST_TRACED_PAIRS and not is_exporting():
        form: Form = torch.compiler.disable(_searched)(traced, shape)
        return form
    rows = _evaluated(traced, *_axes(traced, shape)).expand(shape)
    return matrix_form(rows[0, 0] if shape[:2] == (1, 1) else rows)


def _searched(mask_mod: Traced, shape: Shape) -> Form:
    return _fastest(of_function(mask_mod, shape))


def _evaluated(mask_mod: Traced, *axes: Tensor) -> Tensor:
    with naming_faults("mask_mod"):
        kept: Tensor = on_grid(mask_mod.__call__, *axes)
    if kept.dtype != torch.bool:
        raise InputError(f"mask_mod must return booleans, got {kept.dtype}")
    return kept


def of_function(mask_mod: Traced, shape: Shape) -> Blocks:
    sizes, axes = (_BLOCK, _BLOCK // 4), _axes(mask_mod, shape)
    with naming_faults("mask_mod"):
        surely, perhaps = (x > 0 for x in intervals.over_blocks(mask_mod, axes, sizes))
    blocks = *shape[:2], -(-shape[2] // sizes[0]), -(-shape[3] // sizes[1])
    partial, full = (x.expand(blocks) for x in (perhaps & ~surely, surely))
    return of_blocks(mask_mod, shape, sizes, partial, full)


def of_blocks(
    mask_mod: Traced, shape: Shape, sizes: tuple[int, int], partial: Tensor, full: Tensor
) -> Blocks:
    """The `full` blocks, and what `mask_mod` keeps of the `partial` ones.

    Both are `(batch or 1, heads or 1, rows, columns)`. The function is evaluated over `shape`.
    """
    (tall, wide), (samples, heads, queries, keys) = sizes, _axes(mask_mod, shape)
    partial, full = partial.to(keys.device), full.to(keys.device)
    doubtful = partial.flatten(0, 1).any(0)
    starts = (full != full.roll(1, 3)).flatten(0, 1).any(0) | doubtful | doubtful.roll(1, 1)
    starts[:, 0] = True
    within = torch.arange(wide, device=keys.device)

    def pieces() -> Iterator[runs.Piece]:
        """Blocks that are alike on all their pairs take one column."""
        for row, own in enumerate(queries.split(tall)):
            block = starts[row].nonzero()
            listed = (block * wide + within)[doubtful[row, block] | (within == 0)]
            listed = listed[listed < len(keys)]
            borders, block = F.pad(listed, (0, 1), value=len(keys)), listed // wide
            step = max(runs.PAIRS_AT_ONCE // (len(samples) * len(heads) * len(listed)), 1)
            for some in own.split(step):
                kept = _evaluated(mask_mod, samples, heads, some, listed)
                yield kept & partial[:, :, row, None, block] | full[:, :, row, None, block], borders

    return _of_pieces(pieces, len(keys))


def _axes(mask_mod: Traced, shape: Shape) -> list[Tensor]:
    """All the indices, on the device of the tensors that the function reads."""
    device = mask_mod.tensors[0].device if mask_mod.tensors else "cpu"
    return [torch.arange(size, device=device) for size in shape]


def _of_pieces(pieces: Callable[[], Iterable[runs.Piece]], keys: int) -> Blocks:
    with torch.inference_mode(False), torch.no_grad():
        rows = runs.compressed(pieces)
        rows = rows[0, 0] if math.prod(rows.shape[:2]) == 1 else rows
    return _form(rows, keys)


def _form(rows: Tensor, keys: int, values: Tensor | None = None) -> Blocks:
    return Blocks(sensors=keys, updates=rows.shape[-2], source=Mask(rows, Plans()), values=values)


def _fastest(form: Blocks) -> Form:
    if not form.shared:
        return form
    assert isinstance(form.source, Mask)
    rows = form.source.rows
    pairs, edges = packing.of_mask(rows, form.sensors).pairs(), row_lengths(rows)
    return form.as_edges(form.home) if pairs > _MOST_PAIRS_AN_EDGE * edges.sum() else form


def range_form(first: Any, stop: Any, sensors: int | None) -> Blocks:
    like = first if isinstance(first, Tensor) else stop
    device = like.device if isinstance(like, Tensor) else None
    first, stop = (torch.as_tensor(x, device=device) for x in (first, stop))
    for name, x in (("first", first), ("stop", stop)):
        if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
            raise InputError(f"{name} holds the numbers of keys, so integers, got {x.dtype}")
    pairs = zip(first.shape[::-1], stop.shape[::-1], strict=False)
    fit = all(mine == theirs or 1 in (mine, theirs) for mine, theirs in pairs)
    if not fit or not 1 <= max(first.ndim, stop.ndim) <= 3 or 0 in (*first.shape, *stop.shape):
        raise InputError(
            "first and stop have shape (queries,), (batch, queries) or (batch, heads, queries), "
            f"got {tuple(first.shape)} and {tuple(stop.shape)}"
        )
    with torch.inference_mode(False):  # or no training step could keep them
        rows = torch.stack(torch.broadcast_tensors(first.long(), stop.long()), dim=-1)
        sensors = rows.shape[-2] if sensors is None else check_count("sensors", sensors)
        rows = rows.clamp(0, sensors).cummax(dim=-1).values
    rows = rows[:, None] if rows.ndim == 3 else rows
    return _form(rows, sensors)


def matrix_form(matrix: Tensor) -> Form:
    """From booleans, or from weights that differ between samples."""
    sensors = matrix.shape[-1]
    if matrix.ndim == 2 and is_eager(matrix) and not matrix.is_meta:
        return _fastest(_of_pieces(lambda: runs.pieces_of(matrix[None, None]), sensors))
    values = None
    if matrix.dtype != torch.bool:
        check_weights(matrix)
        learns = matrix.requires_grad or isinstance(matrix, torch.nn.Parameter)
        values = matrix if learns else _copy(matrix)
    rows = _copy(matrix if values is None else matrix > 0)
    rows = rows[:, None] if rows.ndim == 3 else rows
    return _form(rows, sensors, values)


def check_weights(weights: Tensor) -> None:
    rule = (
        "edge weights must be finite and not negative (of an additive mask, give mask > -math.inf)"
    )
    right = (weights >= 0) & weights.isfinite()
    if not all_true(right, rule):
        raise InputError(f"{rule}, got {weights[~right][0].item()}" if is_eager(weights) else rule)


def _copy(tensor: Tensor) -> Tensor:
    """One that no later edit reaches, and that a training step can keep."""
    if torch.compiler.is_compiling():
        return tensor.clone()
    with torch.inference_mode(False):
        return tensor.clone()
