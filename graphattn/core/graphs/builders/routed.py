"""The builder of routed graphs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real

import torch
from torch import Tensor, nn

from graphattn.core.backends import dispatch
from graphattn.core.backends.routed import Question
from graphattn.core.forms.blocks import Blocks, lay_out
from graphattn.core.forms.picking import check_amount, picks
from graphattn.core.forms.routed import TILE_CELLS, Routes, tiles_of
from graphattn.core.graphs.builders.arguments import check_scores
from graphattn.core.graphs.graph import Graph, form_of
from graphattn.core.tensors.checks import check_device, check_mask, check_planes
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.precision import widened
from graphattn.errors import InputError

TOLERANCE = 0.07

MOST_UNROUTED = 1024
LEAST_ROUTED_ON_A_GPU = 20_000
"""A routed layer launches over a hundred operations there, which have not been timed."""
LEAST_EXACT = 512
EXACT_PER_SIDE = 7
SIDES_PER_GROUP = 3.7
"""A *side* is the square root of the sensors. The means then cost about as much as the picks."""
SHARPENING = 2
_VOTERS = [cell for cell in range(TILE_CELLS) if cell % 2 == cell // 8 % 2]
"""Under the check, a tile's groups are ranked by half of its queries, in a chequer, with sharper
scores. That takes half the time and needs smaller budgets. Stored models with a fixed budget
trained on the plain vote, and keep it."""


class Routed(nn.Module):
    """Nearly ordinary attention at a fraction of its cost, which suits pretrained weights.

    For each sample and head, the keys are sorted into equal groups of similar ones. Each tile of 64
    queries hears the groups that get most of its attention key by key, and every other group as its
    mean key and mean value, counted as often as it has members. Global tokens hear and are heard
    exactly. Gradients flow through the scores and the means, not through the choice.

    By default each call checks itself. It computes the exact attention of 64 evenly spread queries,
    and gives each sample and head the smallest budget that keeps them within `tolerance`. A head
    that would save nothing runs dense, as does any call on up to 1,024 nodes (2,048 in half
    precision, and under 20,000 on a GPU). `gat`, `gcn` and `gin` have nothing to check against:
    they use the edges that `exact="sqrt"` picks.

    Args:
        exact: A fixed budget in place of the check: how many keys each node hears one by one,
            rounded up to whole groups. It is a count (int), a share of the grid (float), or
            `"sqrt"`: 7·√nodes and at least 512, and all up to 1,024 nodes.
        tolerance: The root mean square error of a head's output, as a share of the root mean square
            of all heads' exact outputs. By default 0.07.

    Examples:
        >>> import torch, graphattn as ga
        >>> layer = ga.GraphAttention(32, heads=2, graph=ga.Routed(64))
        >>> layer(torch.randn(1, 20, 30, 32)).shape
        torch.Size([1, 20, 30, 32])
    """

    reads = "ranks"
    lays = None

    def __init__(
        self, exact: int | float | str | None = None, *, tolerance: float | None = None
    ) -> None:
        super().__init__()
        if exact is not None and tolerance is not None:
            raise InputError("give a fixed budget (exact) or a tolerance, not both")
        self.exact = exact if exact in (None, "sqrt") else check_amount(exact, "exact")
        self.tolerance = _checked_tolerance(tolerance) if exact is None else None
        self.quick_vote = exact is None

    def is_dense(self, nodes: int, like: Tensor) -> bool:
        """Whether so few `nodes` are not worth checking, in the dtype and device of `like`."""
        if self.tolerance is None:
            return False
        if like.device.type != "cpu":
            return nodes < LEAST_ROUTED_ON_A_GPU
        return nodes <= MOST_UNROUTED * (2 if like.dtype.itemsize == 2 else 1)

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
        cells = sides["sensors"] - leaders
        count = self._count(cells)
        size = min(max(round(math.sqrt(cells) / SIDES_PER_GROUP), 2), count)
        picked = -(-count // size)
        nodes = min(cells, sides["updates"] - leaders)
        if picked * size >= cells or self.is_dense(nodes, q):
            return Graph(lay_out("", sides["grid"], sides["sensor_grid"], leaders))
        sensor_mask = mask if sensor_mask is None and not sides["apart"] else sensor_mask
        for own, x in ((mask, q), (sensor_mask, k)):
            if own is not None:
                check_mask(own, x.shape[2:3])
                check_device("the padding mask", own, "q", q)
                check_planes({"the padding mask": own[:, None]}, q, q.shape[1])
        q, k = widened(q.detach()), widened(with_heads(k.detach(), q.shape[1]))
        tiles, _ = tiles_of(sides["grid"], leaders, q.device)
        if self.quick_vote:
            q, tiles = q * SHARPENING, tiles[:, _VOTERS]
        members, ranking = dispatch.route(Question(q, k, mask, sensor_mask, tiles, leaders, size))
        routes = Routes(members, ranking, picked, self.tolerance, budgets=[])
        return Graph(Blocks(**sides, source=routes))

    def _count(self, cells: int) -> int:
        """How many of `cells` keys are heard one by one, before any check."""
        if isinstance(self.exact, int | float):
            return picks(self.exact, cells)
        if cells <= MOST_UNROUTED:
            return cells
        return max(LEAST_EXACT, round(EXACT_PER_SIDE * math.sqrt(cells)))

    def extra_repr(self) -> str:
        return f"tolerance={self.tolerance}" if self.exact is None else f"exact={self.exact!r}"


@contextmanager
def recorded_budgets(builders: Iterable[nn.Module]) -> Iterator[dict[Routed, Tensor]]:
    """On leaving, it holds what each check chose meanwhile: `(samples, heads)` numbers of keys."""
    lists: dict[Routed, list[list[Tensor]]] = {}
    found: dict[Routed, Tensor] = {}

    def note(builder: Routed, inputs: object, graph: Graph) -> None:
        if isinstance(routes := form_of(graph).source, Routes):
            lists.setdefault(builder, []).append(routes.budgets)

    with ExitStack() as hooks:
        for builder in builders:
            if isinstance(builder, Routed):
                hooks.enter_context(builder.register_forward_hook(note))
        yield found
    for builder, calls in lists.items():
        if budgets := [own for call in calls for own in call]:
            found[builder] = torch.cat(budgets)


def _checked_tolerance(tolerance: object) -> float:
    if tolerance is None:
        return TOLERANCE
    if (
        isinstance(tolerance, bool)
        or not isinstance(tolerance, Real)
        or not 0 < float(tolerance) <= 1
    ):
        raise InputError(f"tolerance must be above 0 and at most 1, got {tolerance!r}")
    return float(tolerance)
