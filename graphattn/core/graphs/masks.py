"""Checking the masks that users give: as a function, as ranges of keys or as a matrix."""

import math
from typing import Any

import torch
from torch import Tensor

from graphattn.core.forms import block_layout, runs
from graphattn.core.forms.base import Form
from graphattn.core.forms.masks import Mask, row_lengths
from graphattn.core.scores.traced import Traced, on_grid, reading_in_range
from graphattn.core.scores.tracing import trace_mask
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.private import all_true
from graphattn.core.tensors.tracing import is_eager
from graphattn.errors import InputError, check_count

_MOST_PAIRS_AN_EDGE = 5
"""A shared mask whose blocks would hold more runs faster as an edge list."""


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
    keys = slice(0, sensors)
    return _fastest(of_rows(lambda queries: (0, evaluated(traced, shape, queries, keys)), shape))


def evaluated(mask_mod: Traced, shape: tuple[int, ...], queries: slice, keys: slice) -> Tensor:
    """`(batch, heads, queries, keys)` booleans, on the device of the tensors that it reads."""
    device = mask_mod.tensors[0].device if mask_mod.tensors else "cpu"
    spans = slice(0, shape[0]), slice(0, shape[1]), queries, keys
    with reading_in_range("mask_mod"):
        found = on_grid(mask_mod, *(torch.arange(s.start, s.stop, device=device) for s in spans))
    if found.dtype != torch.bool:
        raise InputError(f"mask_mod must return booleans, got {found.dtype}")
    return found


def of_rows(rows: runs.Rows, shape: tuple[int, int, int, int], step: int = 0) -> Mask:
    with torch.inference_mode(False), torch.no_grad():
        found = runs.compressed(rows, shape, step)
        found = found[0, 0] if math.prod(shape[:2]) == 1 else found
    return Mask(sensors=shape[3], updates=shape[2], rows=found, plans=Plans())


def _fastest(form: Mask) -> Form:
    if not form.shared:
        return form
    pairs, edges = block_layout.of_mask(form.rows, form.sensors).pairs(), row_lengths(form.rows)
    return form.as_edges(form.home) if pairs > _MOST_PAIRS_AN_EDGE * edges.sum() else form


def range_form(first: Any, stop: Any, sensors: int | None) -> Mask:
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
        updates = rows.shape[-2]
        sensors = updates if sensors is None else check_count("sensors", sensors)
        rows = rows.clamp(0, sensors).cummax(dim=-1).values
    rows = rows[:, None] if rows.ndim == 3 else rows
    return Mask(sensors=sensors, updates=updates, rows=rows, plans=Plans())


def matrix_form(matrix: Tensor) -> Form:
    """From booleans, or from weights that differ between samples."""
    updates, sensors = matrix.shape[-2:]
    if matrix.ndim == 2 and is_eager(matrix) and not matrix.is_meta:
        shape = 1, 1, updates, sensors
        return _fastest(of_rows(lambda queries: (0, matrix[None, None, queries]), shape))
    values = None
    if matrix.dtype != torch.bool:
        check_weights(matrix)
        learns = matrix.requires_grad or isinstance(matrix, torch.nn.Parameter)
        values = matrix if learns else _copy(matrix)
    rows = _copy(matrix if values is None else matrix > 0)
    rows = rows[:, None] if rows.ndim == 3 else rows
    return Mask(sensors=sensors, updates=updates, rows=rows, values=values, plans=Plans())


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
