"""A layer's input, checked: nodes, flattened, and features on edges."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from graphattn.core.forms.base import Grid
from graphattn.core.tensors.checks import as_grid, check_device, check_floating, check_mask
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, by


class Nodes(NamedTuple):
    features: Tensor
    """`(batch, nodes, dim)`, with zeros in the padding."""
    grid: Grid
    mask: Tensor | None
    """`(batch or 1, nodes)`."""

    @property
    def global_tokens(self) -> int:
        return pinned(self.features.shape[1:2])[0] - math.prod(self.grid)


def as_nodes(
    name: str,
    x: Tensor,
    dim: int,
    mask: Tensor | None,
    grid: Sequence[int] | None,
    usual_grid: Grid | None,
    leaders: int,
) -> Nodes:
    """`x` on its own grid, or else on `grid`, on `usual_grid` or in a row."""
    if not isinstance(x, Tensor) or not 2 <= x.ndim <= 5 or x.shape[-1] != dim:
        given = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise InputError(
            f"{name} must have shape (batch, *grid, {dim}), (batch, nodes, {dim}) or "
            f"(nodes, {dim}), got {given}"
        )
    check_floating(name, x)
    if x.ndim == 2:
        x, mask = x[None], mask[None] if isinstance(mask, Tensor) and mask.ndim == 1 else mask
    own = pinned(x.shape[1:-1])
    nodes, grid = math.prod(own), None if grid is None else as_grid(grid)
    if len(own) > 1 and grid is not None and grid != own:
        raise InputError(f"{name} has a {by(own)} grid, got grid={grid}")
    sizes = own if len(own) > 1 else pinned(grid or usual_grid or (nodes - leaders,))
    if min(sizes) < 1 or math.prod(sizes) + leaders != nodes:
        more = f" with {leaders} global tokens" if leaders else ""
        raise InputError(
            f"{name} has {nodes:,} tokens but the {by(sizes)} grid{more} has "
            f"{math.prod(sizes) + leaders:,}"
        )
    if mask is None:
        return Nodes(x.flatten(1, -2), sizes, None)
    check_mask(mask, own)
    check_device("mask", mask, name, x)
    if mask.shape[0] != 1 and mask.shape[0] != x.shape[0]:
        raise InputError(f"the padding mask has {len(mask)} samples but {name} has {len(x)}")
    mask = mask.flatten(1)
    return Nodes(x.flatten(1, -2).masked_fill(~mask[..., None], 0), sizes, mask)


def without_input(nodes: Nodes, unplaced: Tensor) -> Nodes:
    """`nodes` with zeros for the points that a graph could not place, which may hold NaN."""
    x = nodes.features
    if unplaced.shape[1] != x.shape[1] or unplaced.shape[0] not in (1, x.shape[0]):
        raise InputError(
            f"the graph's points are (batch, nodes) = {tuple(unplaced.shape)} but x has "
            f"{tuple(x.shape[:2])}"
        )
    return nodes._replace(features=x.masked_fill(unplaced[..., None].to(x.device), 0))


def check_on_grid(name: str, nodes: Nodes, expected: Grid | None) -> None:
    if expected is not None and len(expected) > 1 and nodes.grid != expected:
        raise InputError(
            f"the layer's graph is for a {by(expected)} grid, got {by(nodes.grid)} as {name}"
        )


def as_edge_features(features: object, dim: int | None, like: Tensor) -> Tensor:
    shape = tuple(features.shape) if isinstance(features, Tensor) else ()
    if not isinstance(features, Tensor) or len(shape) not in (2, 3) or shape[-1] != dim:
        raise InputError(
            f"edge_features= must have shape (edges, {dim}) or (batch, edges, {dim}), "
            f"got {shape or type(features).__name__}"
        )
    check_device("edge_features=", features, "x", like)
    return features.to(like.dtype)
