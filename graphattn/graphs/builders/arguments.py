"""Checks on what builders are given."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from torch import Tensor

from graphattn.errors import InputError, by, check_count
from graphattn.graphs.checks import as_grid, check_alike, check_features
from graphattn.graphs.topk import MAX_NODES
from graphattn.patterns.limits import check_limit


def check_amount(k: object) -> int | float:
    if isinstance(k, Integral):
        return check_count("k", k)
    if isinstance(k, Real) and 0 < float(k) <= 1:
        return float(k)
    raise InputError(f"k must be a count (int, at least 1) or a share (float in (0, 1]), got {k!r}")


def split_nodes(nodes: int, grid: Sequence[int] | None) -> tuple[tuple[int, ...], int]:
    """The grid, and the number of global tokens before it."""
    sizes = (nodes,) if grid is None else as_grid(grid)
    if (cells := math.prod(sizes)) > nodes or min(sizes) < 1:
        raise InputError(f"q has {nodes:,} tokens but the {by(sizes)} grid has {cells:,}")
    return sizes, nodes - cells


def check_scores(q: Tensor, k: Tensor, grid: Sequence[int] | None) -> tuple[tuple[int, ...], int]:
    check_features("q", q)
    check_features("k", k)
    check_alike("k", k, "q", q, axes=4)
    check_limit("the number of nodes in a Top-k graph", q.shape[2], MAX_NODES, "use a pattern")
    return split_nodes(q.shape[2], grid)
