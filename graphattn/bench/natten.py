"""NATTEN's interface against plain PyTorch, and on a GPU against NATTEN itself."""

import functools

from torch import Tensor

from graphattn.bench import pattern_peers
from graphattn.bench.contest import OURS, Contest, Contestant, Setup, Table, describe
from graphattn.core.graphs import scope
from graphattn.core.graphs.given import pattern_form
from graphattn.natten import legacy, na2d
from graphattn.patterns import neighbourhood


def table(target: str, setup: Setup) -> Table:
    setup.takes(target, "batch", "grid", "heads", "head_dim")
    return {
        "na2d, kernel 7": functools.partial(_contest, setup, 7, split=False),
        "na2d, kernel 13": functools.partial(_contest, setup, 13, split=False),
        "na2d_qk, softmax, na2d_av, kernel 7": functools.partial(_contest, setup, 7, split=True),
    }


def _contest(setup: Setup, kernel: int, split: bool) -> Contest:
    """Every contestant reads `(batch, heads, nodes, dim)`, through a view where it must."""
    grid = setup.grid_or((56, 56))
    batch, heads, head_dim = setup.batch or 8, setup.heads or 3, setup.head_dim or 32
    pattern = neighbourhood(kernel)
    form = pattern_form(pattern, grid, None, 0)
    q, k, v = (setup.random(batch, heads, form.updates, head_dim) for _ in range(3))

    def attend() -> Tensor:
        query, key, value = (x.unflatten(2, grid) for x in (q, k, v))
        if split:
            weights = legacy.na2d_qk(query * head_dim**-0.5, key, kernel).softmax(-1)
            return legacy.na2d_av(weights, value, kernel).flatten(2, 3)
        query, key, value = (x.movedim(1, 3) for x in (query, key, value))
        return na2d(query, key, value, kernel).movedim(3, 1).flatten(2, 3)

    ours = Contestant(OURS, lambda: scope.within(scope.Scope(setup.backend), attend), (q, k, v))
    peers = []
    for name, peer in pattern_peers.peers(pattern, form, setup.device).items():
        forward = functools.partial(peer, q, k, v, None)
        peers.append(Contestant(name, forward, (q, k, v), compiled="compiled" in name))
    title = describe(
        f"{'split' if split else 'fused'}, kernel {kernel}", grid, batch, heads, head_dim
    )
    return Contest(title, [ours, *peers])
