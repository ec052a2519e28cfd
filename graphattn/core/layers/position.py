"""Choosing a layer's position bias, and handing it to the operator on each call."""

from typing import Any

from torch import Tensor, nn

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Grid
from graphattn.core.forms.tiles import Tiles
from graphattn.core.layers import places
from graphattn.core.layers.bias import KINDS, FullBias, PatternBias
from graphattn.errors import InputError, check_choice

CHOICES = ("auto", "none", *KINDS, "alibi")

_NEEDS = "needs op='dot', or another operator that takes a bias, on a pattern or on full attention"


class Alibi(nn.Module):
    """A fixed bias that falls with the distance between the two cells."""


def make_bias(
    kind: str, patterns: list[str | None] | None, heads: int, grid: Grid | None
) -> nn.Module | None:
    """`patterns` has the layer's or each head's; it is None if the operator takes no bias."""
    check_choice("bias", kind, CHOICES)
    if kind == "none" or (kind == "auto" and not any(patterns or ())):
        return None
    if patterns is None or (kind != "auto" and None in patterns):
        raise InputError(f"bias={kind!r} {_NEEDS}")
    if kind == "alibi":
        return Alibi()
    if len(patterns) == 1:
        return _learned(kind, patterns[0], heads, grid)
    if not patterns:
        raise InputError(
            f"bias={kind!r} needs the pattern when the layer is made, to size its table"
        )
    return nn.ModuleList([_learned(kind, pattern, 1, grid) for pattern in patterns])  # type: ignore[misc]


def bias_for(
    bias: nn.Module, form: Form, grid: Grid, sensor_grid: Grid, q: Tensor, heads: int
) -> tuple[Any, Tensor | None]:
    """What the operator gets as `bias`, and what only a value for each edge can say."""
    if isinstance(bias, Alibi):
        return _alibi(form, grid, sensor_grid, places.alibi_slopes(heads, q))
    if not isinstance(bias, nn.ModuleList):
        return _tables(bias, form, grid), None
    if len(form.parts) != len(bias):
        raise InputError(
            "the layer has a position bias for each head's own pattern, so it takes no graph="
        )
    return [_tables(own, part, grid) for own, part in zip(bias, form.parts, strict=True)], None


def _learned(kind: str, pattern: str | None, heads: int, grid: Grid | None) -> nn.Module | None:
    if pattern:
        return PatternBias("pair" if kind == "auto" else kind, heads, tables.decode(pattern))
    if kind == "auto":
        return None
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


def _alibi(form: Form, grid: Grid, sensor_grid: Grid, slopes: Tensor) -> tuple[Any, Tensor | None]:
    if not all(part.kind == "tiles" for part in form.parts or (form,)):
        raise InputError(f"bias='alibi' {_NEEDS}")
    if isinstance(form, Tiles) and places.has_distance_tables(form.layout):
        distances = places.distance_tables(form.layout, grid, sensor_grid, slopes)
        return [-slopes[:, None, None, None] * table for table in distances], None
    return None, -places.edge_distances(form, grid, sensor_grid, slopes)[:, None, None] * slopes
