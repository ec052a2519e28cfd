"""Choosing a layer's position bias, and handing it to the operator on each call."""

from typing import Any

import torch
from torch import Tensor, nn

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Grid
from graphattn.core.graphs.builders.heads import Heads, by_head, laid_by
from graphattn.core.layers import places
from graphattn.core.layers.bias import KINDS, ByPair, FullBias, PatternBias
from graphattn.core.operators.arguments import ScoreMod
from graphattn.core.tensors.tracing import is_exporting
from graphattn.errors import InputError, check_choice
from graphattn.patterns.limits import MAX_TABLE_ENTRIES

CHOICES = ("auto", "none", *KINDS, "alibi")

_MOST_PAIRS_IN_A_TABLE = 2**20
_NEEDS = "needs op='dot', or another operator that takes a bias, on a pattern or on full attention"
_DECLARE = 'Set its attribute `lays` to that pattern, as in lays = "octagon"'


class Alibi(nn.Module):
    """A fixed bias that falls with the distance between the two cells."""


def make_bias(
    kind: str, builder: nn.Module | None, takes_bias: bool, heads: int, grid: Grid | None
) -> nn.Module | None:
    """The layer's bias, which is a list of them if the builder is one."""
    check_choice("bias", kind, CHOICES)
    if kind == "none" or (kind == "auto" and (builder is None or not takes_bias)):
        return None
    builders = [] if builder is None else by_head(builder)
    lays_none = any(getattr(own, "lays", "") is None for own in builders)
    if not takes_bias or (kind != "auto" and lays_none):
        raise InputError(f"bias={kind!r} {_NEEDS}")
    if kind == "alibi":
        return Alibi()
    if builder is None:
        raise InputError(
            f"bias={kind!r} needs the pattern when the layer is made, to size its table"
        )
    if not isinstance(builder, Heads):
        return _learned(kind, builder, heads, grid)
    each: list[Any] = [_learned(kind, own, 1, grid) for own in builder]
    return None if each.count(None) == len(each) else nn.ModuleList(each)


def reads_size(bias: nn.Module | None, cross: bool) -> bool:
    """Whether the bias of two cells depends on the size of their grids."""
    if isinstance(bias, nn.ModuleList):
        return any(reads_size(own, cross) for own in bias)
    return isinstance(bias, FullBias) or (cross and isinstance(bias, Alibi))


def check_declared(builder: nn.Module, form: Form) -> None:
    """Refuse a pattern that is owed a bias, and has none since its builder did not name it."""
    for own, part in zip(by_head(builder), form.parts or (form,), strict=False):
        if part.pattern and not hasattr(own, "lays"):
            raise InputError(
                f"{type(own).__name__} returns a pattern's graph, which has a position bias. "
                f'{_DECLARE}, or make the layer with bias="none"'
            )


def bias_for(
    bias: nn.Module, form: Form, grids: places.Grids, causal: places.Axes, q: Tensor, heads: int
) -> tuple[Any, Tensor | None]:
    """What the operator gets as `bias`, and what only a value for each edge can say."""
    if _is_large_and_full(form, heads, q):
        if isinstance(bias, FullBias):
            return _as_score_mod(bias.by_pair(form, grids[0]), form.global_tokens), None
        if isinstance(bias, Alibi):
            by_pair = places.alibi_by_pair(grids, places.alibi_slopes(heads, q))
            return _as_score_mod(by_pair, form.global_tokens), None
    if isinstance(bias, Alibi):
        return _alibi(form, grids, causal, places.alibi_slopes(heads, q))
    grid = grids[0]
    if not isinstance(bias, nn.ModuleList):
        return _tables(bias, form, grid), None
    if len(form.parts) != len(bias):
        raise InputError(
            "the layer has a position bias for each head's own pattern, so it takes no graph="
        )
    return [_tables(own, part, grid) for own, part in zip(bias, form.parts, strict=True)], None


def _is_large_and_full(form: Form, heads: int, like: Tensor) -> bool:
    """Whether to compute the bias in the kernel. Off the CPU a table is faster, while it fits."""
    pairs = form.updates * form.sensors
    large = pairs > _MOST_PAIRS_IN_A_TABLE if like.is_cpu else heads * pairs > MAX_TABLE_ENTRIES
    return large and form.pattern == "" and not is_exporting()


def _as_score_mod(by_pair: ByPair, global_tokens: int) -> ScoreMod:
    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        if not global_tokens:
            return score + by_pair(h, i, j)
        i, j = i - global_tokens, j - global_tokens
        bias = by_pair(h, i.clamp(min=0), j.clamp(min=0))
        return torch.where((i < 0) | (j < 0), score, score + bias)

    return score_mod


def _learned(kind: str, builder: nn.Module, heads: int, grid: Grid | None) -> nn.Module | None:
    pattern = laid_by(builder)
    if pattern:
        return PatternBias("pair" if kind == "auto" else kind, heads, tables.decode(pattern))
    if kind == "auto":
        return None
    if pattern is None:
        raise InputError(
            f"bias={kind!r} {_NEEDS}. If {type(builder).__name__} lays one: {_DECLARE}"
        )
    if grid is None:
        raise InputError(f"bias={kind!r} on full attention needs grid=, to size its table")
    return FullBias(kind, heads, grid)


def _tables(bias: Any, form: Form, grid: Grid) -> list[Tensor] | None:
    if bias is None:
        return None
    if not bias.fits(form):
        raise InputError(
            "the layer's position bias is for the pattern that it was made with, and this call has "
            'another graph; make the layer with bias="none"'
        )
    found: list[Tensor] = bias(form, grid)
    return found


def _alibi(
    form: Form, grids: places.Grids, causal: places.Axes, slopes: Tensor
) -> tuple[Any, Tensor | None]:
    if not all(part.pattern is not None for part in form.parts or (form,)):
        raise InputError(f"bias='alibi' {_NEEDS}")
    if form.pattern is not None and places.has_distance_tables(form.laid):
        distances = places.distance_tables(form.laid, grids, slopes)
        return [-slopes[:, None, None, None] * table for table in distances], None
    return None, -places.edge_distances(form, grids, causal, slopes)[:, None, None] * slopes
