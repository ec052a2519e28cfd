"""Vision GNN's max-relative convolution (Han et al. 2022), with its search for neighbours."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphattn.bench.contest import OURS, Contest, Contestant, Setup, describe
from graphattn.bench.cores import TOPK_TOLERANCE
from graphattn.core.graphs import scope
from graphattn.core.graphs.builders import KNN
from graphattn.core.operators.pooling import max_pool

NEIGHBOURS = 9


def contest(setup: Setup) -> Contest:
    """`Linear([xᵢ, maxⱼ xⱼ − xᵢ])`, by default at the sizes of ViG-Ti."""
    setup.takes("max-relative", "batch", "grid", "head_dim")
    grid, batch, dim = setup.grid_or((196,)), setup.batch or 16, setup.head_dim or 192
    x = setup.random(batch, math.prod(grid), dim)
    linear, knn = nn.Linear(2 * dim, dim).to(x), KNN(NEIGHBOURS)

    def ours() -> Tensor:
        head = x[:, None]
        graph = knn(head, head)
        return scope.within(scope.Scope(setup.backend), lambda: max_pool(graph, head))[:, 0]

    def convolve(largest: Callable[[], Tensor]) -> Tensor:
        out: Tensor = linear(torch.cat([x, largest() - x], dim=-1))
        return out

    ways: dict[str, Callable[[], Tensor]] = {
        OURS: ours,
        "topk and gather": functools.partial(_by_gather, x),
        "topk and index_select": functools.partial(_by_rows, x),
    }
    contestants = [
        Contestant(name, functools.partial(convolve, largest), [x, *linear.parameters()])
        for name, largest in ways.items()
    ]
    what = f"a max-relative convolution on {NEIGHBOURS} nearest neighbours"
    return Contest(describe(what, grid, batch, 1, dim), contestants, 4 * TOPK_TOLERANCE)


def _nearest(x: Tensor) -> Tensor:
    unit = F.normalize(x.detach().float(), dim=-1)
    return (unit @ unit.mT).topk(min(NEIGHBOURS, x.shape[1]), sorted=False).indices


def _by_gather(x: Tensor) -> Tensor:
    index = _nearest(x)
    heard = x.gather(1, index.flatten(1)[..., None].expand(-1, -1, x.shape[2]))
    return heard.view(*index.shape, -1).max(2).values


def _by_rows(x: Tensor) -> Tensor:
    index = _nearest(x) + x.shape[1] * torch.arange(len(x), device=x.device)[:, None, None]
    return x.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, -1).max(2).values
