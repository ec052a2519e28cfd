"""The builder of routed graphs."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from graphattn.core.backends import dispatch
from graphattn.core.backends.routed import Question
from graphattn.core.forms.picking import check_amount, picks
from graphattn.core.forms.routed import Routes, tiles_of
from graphattn.core.forms.tiles import lay_out
from graphattn.core.graphs.builders.arguments import check_scores
from graphattn.core.graphs.graph import Graph
from graphattn.core.tensors.checks import check_device, check_mask, check_planes
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.precision import widened

MOST_UNROUTED = 1024
LEAST_EXACT = 512
EXACT_PER_SIDE = 7
SIDES_PER_GROUP = 3.7
"""A *side* is the square root of the sensors. The means then cost about as much as the picks."""


class Routed(nn.Module):
    """Nearly ordinary attention at a fraction of its cost, which suits pretrained weights.

    For each sample and head, the keys are sorted into equal groups of similar ones. Each tile of 64
    queries hears the groups that get most of its attention key by key, and every other group as its
    mean key and mean value, counted as often as it has members. Global tokens hear and are heard
    exactly. Gradients flow through the scores and the means, not through the choice. `gat`, `gcn`
    and `gin` use the picked edges only.

    Args:
        exact: How many sensors each node hears one by one, rounded up to whole groups: a count
            (int) or a share of the grid (float). By default it is 7·√nodes and at least 512, and
            all of them up to 1,024 nodes, where routing would save nothing.

    Examples:
        >>> import torch, graphattn as ga
        >>> layer = ga.GraphAttention(32, heads=2, graph=ga.Routed(64))
        >>> layer(torch.randn(1, 20, 30, 32)).shape
        torch.Size([1, 20, 30, 32])
    """

    reads = "ranks"

    def __init__(self, exact: int | float | None = None) -> None:
        super().__init__()
        self.exact = None if exact is None else check_amount(exact, "exact")

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        grid: Sequence[int] | None = None,
        sensor_grid: Sequence[int] | None = None,
        mask: Tensor | None = None,
        sensor_mask: Tensor | None = None,
    ) -> Graph:
        sides = check_scores(q, k, grid, sensor_grid)
        leaders = sides["global_tokens"]
        size, picked, groups = _sizes(self.exact, sides["sensors"] - leaders)
        if picked >= groups:
            return Graph(lay_out("", sides["grid"], sides["sensor_grid"], leaders))
        sensor_mask = mask if sensor_mask is None and not sides["apart"] else sensor_mask
        for own, x in ((mask, q), (sensor_mask, k)):
            if own is not None:
                check_mask(own, x.shape[2:3])
                check_device("the padding mask", own, "q", q)
                check_planes({"the padding mask": own[:, None]}, q, q.shape[1])
        q, k = widened(q.detach()), widened(with_heads(k.detach(), q.shape[1]))
        tiles, _ = tiles_of(sides["grid"], leaders, q.device)
        asked = Question(q, k, mask, sensor_mask, tiles, leaders, size, picked)
        members, ranking = dispatch.route(asked)
        return Graph(Routes(**sides, members=members, ranking=ranking, picks=picked))

    def extra_repr(self) -> str:
        return f"exact={self.exact}"


def exact_count(exact: int | float | None, cells: int) -> int:
    """How many of `cells` sensors `Routed(exact)` hears one by one."""
    size, picked, _ = _sizes(exact, cells)
    return min(size * picked, cells)


def _sizes(exact: int | float | None, cells: int) -> tuple[int, int, int]:
    """The size of a group, how many a tile picks, and how many there are."""
    if exact is None:
        exact = max(LEAST_EXACT, round(EXACT_PER_SIDE * math.sqrt(cells)))
        exact = cells if cells <= MOST_UNROUTED else exact
    count = picks(exact, cells)
    size = min(max(round(math.sqrt(cells) / SIDES_PER_GROUP), 2), count)
    return size, -(-count // size), -(-cells // size)
