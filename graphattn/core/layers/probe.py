"""Which pattern a builder lays. A layer must know when it is made, to size its position bias."""

import copy
import math

import torch
from torch import nn

from graphattn.core.forms.base import Grid
from graphattn.core.forms.tables import decode
from graphattn.core.forms.tiles import Misfit
from graphattn.core.graphs.builders.heads import Tokens, build
from graphattn.patterns.lattice import period

_TRIALS = (((4, 6), (20, 24)), ((6,), (400,)), ((2, 2, 3), (6, 8, 10)))


def pattern_of(
    builder: nn.Module, heads: int, dim: int, grid: Grid | None, leaders: int
) -> str | None:
    """The JSON of the pattern that `builder` returns on every grid, "" for all pairs, or None.

    A copy of it is tried on empty batches, so it does no work and keeps no trace of them.
    """

    def trial(own: Grid, may_refit: bool = True) -> set[str | None]:
        """Empty if the builder fails."""
        x = torch.empty(0, heads, leaders + math.prod(own), dim, device="cpu")
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                form = build(copy.deepcopy(builder).eval(), Tokens(x, x, x, x, own))
        except Misfit as error:
            return trial(_fitting(error.pattern), False) if may_refit and error.pattern else set()
        except Exception:  # it needs real tokens, or other axes
            return set()
        return {getattr(form, "pattern", None)}

    for grids in _TRIALS:
        if grid is None or len(grid) == len(grids[0]):
            found = {pattern for own in (grids[0], grid or grids[1]) for pattern in trial(own)}
            if found:
                return found.pop() if len(found) == 1 else None
    return None


def _fitting(text: str) -> Grid:
    """A small grid that a pattern fits, even if it wraps."""
    pattern = decode(text)
    return tuple(period(pattern.lattice, axis) for axis in range(pattern.ndim))
