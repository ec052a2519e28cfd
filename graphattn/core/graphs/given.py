"""Checking the graphs that users give, and putting each into its form."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphattn.core.backends.sorting import sorted_edges
from graphattn.core.forms.base import Form
from graphattn.core.forms.blocks import Blocks, lay_out
from graphattn.core.forms.edges import MAX_NODES, EdgeList, Edges, listed
from graphattn.core.forms.lists import neighbours
from graphattn.core.forms.nearest import Nearest
from graphattn.core.forms.picking import check_amount
from graphattn.core.forms.search import Search
from graphattn.core.graphs import masks
from graphattn.core.tensors.caching import Plans, lasting
from graphattn.core.tensors.checks import as_grid
from graphattn.core.tensors.precision import widened
from graphattn.core.tensors.private import constant
from graphattn.core.tensors.tracing import is_eager, pinned
from graphattn.errors import InputError, check_count
from graphattn.patterns import Pattern
from graphattn.patterns.limits import check_limit
from graphattn.patterns.loading import as_pattern

Sizes = int | Sequence[int]


def pattern_form(
    pattern: Pattern | str, grid: Sizes, sensor_grid: Sizes | None, global_tokens: int
) -> Blocks:
    text = _pattern_text(pattern) if isinstance(pattern, str) else as_pattern(pattern)._json
    leaders = check_count("global_tokens", global_tokens, 0)
    return lay_out(
        text, as_grid(grid), None if sensor_grid is None else as_grid(sensor_grid), leaders
    )


@constant
def _pattern_text(name: str) -> str:
    return as_pattern(name)._json


def full_form(nodes: Sizes) -> Blocks:
    sensors, updates = _sides(nodes)
    form = lay_out("", (updates,), (sensors,), 0)
    return dataclasses.replace(form, apart=True) if isinstance(nodes, Sequence) else form


def edge_form(edge_index: Any, nodes: Sizes, weights: Any) -> Edges:
    """Check a user's edges, and sort them."""
    sensors, updates = _sides(nodes)
    check_limit("the number of nodes in a graph", max(sensors, updates), MAX_NODES)
    index = _tensor("an edge index", edge_index)
    if index.ndim != 2 or len(index) != 2:
        raise InputError(f"an edge index has shape (2, edges), got {tuple(index.shape)}")
    if (index.is_floating_point() or index.dtype == torch.bool) and index.numel():
        raise InputError(f"an edge index holds integers, got {index.dtype}")
    two_sets = isinstance(nodes, Sequence)
    with torch.inference_mode(False):  # or no training step could keep them
        edges = sorted_edges(index.long(), sensors, updates)
        form = Edges(sensors=sensors, updates=updates, apart=two_sets, edges=edges)
        return form if weights is None else _weighted(form, _tensor("edge weights", weights))


def dense_form(matrix: Any) -> Form:
    matrix = matrix if isinstance(matrix, Tensor) else torch.as_tensor(matrix, device="cpu")
    if not 2 <= matrix.ndim <= 4 or 0 in matrix.shape[-2:]:
        raise InputError(
            "a dense graph has shape (updates, sensors), with (batch,) or (batch, heads) before "
            f"it if it varies, got {tuple(matrix.shape)}"
        )
    if matrix.ndim > 2:
        return masks.matrix_form(matrix)
    _tensor("a matrix that the batch shares", matrix)
    if matrix.dtype == torch.bool:
        return masks.matrix_form(matrix)
    masks.check_weights(matrix)
    updates, sensors = matrix.shape
    with torch.inference_mode(False):
        update, sensor = matrix.nonzero(as_tuple=True)
        form = Edges(sensors=sensors, updates=updates, edges=EdgeList(sensor, update, len(sensor)))
        return _reading(form, matrix, update * sensors + sensor)


def mask_form(mask_mod: Any, nodes: Sizes, batch: int | None, heads: int | None) -> Form:
    form = masks.function_form(mask_mod, *_sides(nodes), batch, heads)
    return dataclasses.replace(form, apart=isinstance(nodes, Sequence))


def point_form(points: Any, k: int | float) -> Form:
    if not isinstance(points, Tensor):  # by way of NumPy, Python's floats keep their precision
        points = torch.as_tensor(np.array(points), device="cpu")
    if points.ndim not in (2, 3) or 0 in points.shape[-2:] or points.is_complex():
        raise InputError(
            f"points have shape (batch, nodes, axes) or (nodes, axes), got {tuple(points.shape)}"
        )
    batch = points.detach() if points.ndim == 3 else points.detach()[None]
    batch = widened(batch).clone() if batch.is_floating_point() else batch.double()
    finite, nodes = lasting(batch.isfinite().all(-1)), pinned(batch.shape[1:2])[0]
    readable = points.ndim == 2 or (finite.is_cpu and is_eager(finite))
    real = None if readable and finite.all() else finite
    form = Blocks(
        sensors=nodes,
        updates=nodes,
        update_mask=real,
        sensor_mask=real,
        unplaced=None if real is None else lasting(~real),
        source=Nearest(batch, None, Search(check_amount(k), dilation=1, euclidean=True), Plans()),
    )
    if points.ndim == 3:
        return form
    with torch.inference_mode(False):
        index, heard = (table[0, 0] for table in neighbours(form, form.home))
        edges = listed(form, index[heard], heard.nonzero()[:, 0].contiguous(), None)
    return dataclasses.replace(edges, unplaced=form.unplaced)


def _sides(nodes: Sizes) -> tuple[int, int]:
    sizes = nodes if isinstance(nodes, Sequence) and not isinstance(nodes, str) else (nodes, nodes)
    if len(sizes) != 2:
        raise InputError(f"nodes is a count or (sensors, updates), got {nodes!r}")
    if any(isinstance(size, torch.SymInt) for size in sizes):
        sizes = pinned(sizes)
    return check_count("nodes", sizes[0]), check_count("nodes", sizes[1])


def _tensor(name: str, given: Any) -> Tensor:
    """A tensor stays where it is, even if the default device is `meta`."""
    tensor = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    if tensor.is_meta:
        raise InputError(f'{name} must hold values, got a meta tensor; make it with device="cpu"')
    return tensor


def _weighted(form: Edges, weights: Tensor) -> Edges:
    if weights.shape != (shape := (form.edges.given,)):
        raise InputError(f"weights must have shape (edges,) = {shape}, got {tuple(weights.shape)}")
    masks.check_weights(weights.detach())
    assert form.edges.place is not None
    return _reading(form, weights, form.edges.place)


def _reading(form: Edges, weights: Tensor, lookup: Tensor) -> Edges:
    """`form` weighted by `weights.flatten()[lookup]`: a copy, unless they learn."""
    if weights.requires_grad or isinstance(weights, torch.nn.Parameter):
        return dataclasses.replace(form, values=weights, lookup=lookup)
    return dataclasses.replace(form, values=widened(weights).to(lookup.device).flatten()[lookup])
