"""The block layout: each block is a list of queries, a list of keys and maybe a bit for each pair.

The form keeps what its blocks come from, as they cannot all be listed at once: a search waits for
the padding, a routed graph for the call, and a mask for the size of block that the kernel wants.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Matrices
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.forms.masks import Mask, window_of
from graphattn.core.forms.nearest import Nearest
from graphattn.core.forms.routed import Routes
from graphattn.core.forms.tables import Laid
from graphattn.core.forms.tiles import Tiles
from graphattn.core.tensors.caching import Plans, planned
from graphattn.core.tensors.heads import one_head
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import by

_KINDS = {Mask: "mask", Nearest: "nearest", Routes: "routed", Tiles: "chosen"}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Blocks(Form):
    """Only a mask has `values`, which may lack the axis of heads."""

    layout: ClassVar[str] = "blocks"

    source: str | Mask | Nearest | Routes | Tiles
    """A string is a `pattern`. Back ends get a search or a routed graph as its `Tiles`.

    The others have a `tensor()`, whose device and first axes are the graph's.
    """

    @property
    def kind(self) -> str:
        return "tiles" if isinstance(self.source, str) else _KINDS[type(self.source)]

    @property
    def shared(self) -> bool:
        return isinstance(self.source, str) or self.source.tensor().ndim == 2

    @property
    def home(self) -> torch.device:
        if not isinstance(self.source, str):
            return (self.source.tensor() if self.values is None else self.values).device
        mask = self.update_mask if self.sensor_mask is None else self.sensor_mask
        return torch.device("cpu") if mask is None else mask.device

    @property
    def origin(self) -> object:
        return self.source.plans if isinstance(self.source, Mask) else self.laid

    def batch_tensors(self) -> dict[str, Tensor]:
        if isinstance(self.source, str) or self.shared:
            return super().batch_tensors()
        return super().batch_tensors() | {"the graph": self.source.tensor().to(self.home)}

    def describe(self, side: str) -> str:
        if not self.pattern:
            return super().describe(side)
        grid = by(self.sensor_grid if side == "sensor" else self.grid)
        leaders = f" with {self.global_tokens} global tokens" if self.global_tokens else ""
        return f"the graph's {grid} {'' if self.one_set else side + ' '}grid{leaders}"

    def candidates(self) -> float | Tensor:
        return self.source.picked_among if isinstance(self.source, Mask) else 1.0

    def with_masks(self, update_mask: Tensor | None, sensor_mask: Tensor | None) -> Self:
        form = super().with_masks(update_mask, sensor_mask)
        if isinstance(self.source, Nearest) and form.sensor_mask is not self.sensor_mask:
            return dataclasses.replace(form, source=self.source._replace(plans=Plans()))
        return form

    def of_head(self, head: int, heads: int) -> Self:
        if self.shared or not isinstance(self.source, Mask | Routes):
            return self
        values = self.values
        values = values if values is None or values.ndim < 4 else one_head(values, head, heads)
        return dataclasses.replace(self, source=self.source.of_head(head, heads), values=values)

    def with_self_loops(self) -> Form:
        source = self.source
        if self.shared:
            whole = source.loops().all() if isinstance(source, Mask) else tables.loops(self.laid)
            return self if whole else self.as_edges(self.home).with_self_loops()
        if isinstance(source, Nearest):
            return dataclasses.replace(self, source=source._replace(self_loops=True))
        if isinstance(source, Mask) and not source.is_matrix():
            return dataclasses.replace(self, source=source.with_loops())
        return looped(self)

    def tiles(self, device: torch.device) -> Tiles:
        """The blocks of any source but a mask. In these, every pair is an edge."""
        source = self.source
        assert not isinstance(source, Mask)
        if isinstance(source, str):
            return Tiles(tables.groups(self.laid, device), tables.slot_of_node(self.laid, device))
        return (source if isinstance(source, Tiles) else source.tiles(self)).to(device)

    def weights_on(self, device: torch.device) -> Tensor | None:
        """`(batch or 1, heads or 1, queries, keys)`."""
        if (weights := self.values) is None:
            return None
        weights = weights if weights.ndim == 4 else weights[:, None]
        return weights.to(device, torch.promote_types(weights.dtype, torch.float32)).clamp(min=0)

    def matrices(self, device: torch.device) -> Matrices:
        source = self.source
        if not (isinstance(source, Mask) and source.is_matrix()):
            self.check_dense()
        if isinstance(source, Mask):
            exists = window_of(source.rows_on(device), 0, self.sensors)
        else:
            exists = self.tiles(device).matrix(self.sensors)
        return Matrices(self.without_padding(exists), self.weights_on(device))

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        source = self.source
        if isinstance(source, Mask) and source.is_matrix():
            return super().degrees(device, dtype)
        if isinstance(source, Mask):
            return source.degrees(self, device, dtype)
        if isinstance(source, str) and not self.masked:
            return _degrees(self.laid, device, dtype)
        return self.tiles(device).degrees(self, dtype)

    def as_edges(self, device: torch.device) -> Edges:
        """The same graph as an edge list, if the batch shares it."""
        if isinstance(self.source, Mask):
            return Edges(**self.sides(), edges=self.source.listed())
        # `torch.compile` cannot call the methods of a planned object, so it gets a new one.
        make = _listed if torch.compiler.is_compiling() else _kept_list
        return Edges(**self.sides(), edges=make(self.laid, device))

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.as_edges(device).edge_list(device) if self.shared else super().edge_list(device)

    def edge_count(self) -> int:
        return super().edge_count() if self.pattern is None else tables.edge_count(self.laid)

    def edge_weights(self, device: torch.device) -> Tensor | None:
        return None if self.values is None else super().edge_weights(device)


def lay_out(
    pattern: str, grid: Sequence[int], sensor_grid: Sequence[int] | None, global_tokens: int
) -> Blocks:
    """`pattern`, which is JSON or "" for full attention, on one grid or between two."""
    grid, sensor_grid = pinned(grid), pinned(sensor_grid or grid)
    (leaders,) = pinned([global_tokens])
    tables.kernel_shapes((pattern, grid, sensor_grid, leaders))  # refuses a grid that cannot fit
    return Blocks(
        source=pattern,
        sensors=leaders + math.prod(sensor_grid),
        updates=leaders + math.prod(grid),
        grid=grid,
        sensor_grid=sensor_grid,
        global_tokens=leaders,
        apart=grid != sensor_grid,
        causal_axes=tables.causal_axes(pattern),
    )


def looped(form: Form) -> Blocks:
    """Any form as matrices, with the self-loops that it lacks at weight 1."""
    exists, weights = form.matrices(form.home)
    added = torch.eye(form.updates, dtype=torch.bool, device=form.home) & ~exists
    values = None if weights is None else torch.where(added, 1, weights)
    mask = Mask(exists | added, picked_among=form.candidates())
    return Blocks(**form.sides(), source=mask, values=values)


def _listed(laid: Laid, device: torch.device) -> EdgeList:
    sensor, update = tables.edge_table(laid, device)[:2]
    return EdgeList(sensor, update, sensor.size(0), origin=laid, plans=Plans())


_kept_list = planned(_listed)


@planned
def _degrees(laid: Laid, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    form = lay_out(*laid)
    return form.tiles(device).degrees(form, dtype)
