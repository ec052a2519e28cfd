"""The tile form: a pattern, as groups of index tables that the whole batch shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Biases, Form, Grid
from graphattn.core.forms.edges import EdgeList, Edges
from graphattn.core.forms.grouped import Grouped
from graphattn.core.forms.tables import Layout
from graphattn.core.tensors.caching import Plans, planned
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, by


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Tiles(Grouped):
    """It holds no tables itself; see `graphattn.core.forms.tables`."""

    kind: ClassVar[str] = "tiles"

    pattern: str
    """The pattern as JSON, or "" when every node hears every node."""
    grid: Grid
    sensor_grid: Grid

    @property
    def layout(self) -> Layout:
        leaders = pinned([self.global_tokens])[0]
        return self.pattern, pinned(self.grid), pinned(self.sensor_grid), leaders

    @property
    def shared(self) -> bool:
        return True

    @property
    def origin(self) -> object:
        return self.layout

    def groups(self, device: torch.device) -> tuple[tables.Group, ...]:
        return tables.groups(self.layout, device)

    def slot_of_node(self, device: torch.device) -> Tensor:
        return tables.slot_of_node(self.layout, device)

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        table = tables.edge_table(self.layout, device)
        return table[0], table[1]

    def edge_count(self) -> int:
        return tables.edge_count(self.layout)

    def edge_weights(self, device: torch.device) -> None:
        return None

    def as_edges(self, device: torch.device) -> Edges:
        """The same graph as an edge list, whose plans are kept with the pattern's tables.

        `torch.compile` cannot call the methods of a planned object, so it gets a new one.
        """
        make = _listed if torch.compiler.is_compiling() else _kept_list
        return Edges(**self.sides(), edges=make(self.layout, device))

    def with_self_loops(self) -> Form:
        if tables.hears_itself(self.layout):
            return self
        return self.as_edges(self.home).with_self_loops()

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.masked:
            return super().degrees(device, dtype)
        return _degrees(self.layout, device, dtype)

    def kernel_shapes(self) -> list[tables.GroupShape]:
        return [tables.GroupShape(*shape) for shape in tables.kernel_shapes(self.layout)]

    def group_biases(self, bias: Tensor | Sequence[Tensor], heads: int) -> Biases:
        given = list(bias) if isinstance(bias, list | tuple) else [bias]
        shapes = self.kernel_shapes()
        if len(given) != len(shapes):
            raise InputError(
                f"the pattern has {len(shapes)} kernels, so it takes as many biases, "
                f"got {len(given)}"
            )
        biases: list[Tensor | None] = []
        for table, shape in zip(given, shapes, strict=True):
            expected = (heads, shape.updates, shape.sensors)
            size = pinned(table.shape) if isinstance(table, Tensor) else type(table).__name__
            if not isinstance(table, Tensor) or (size != expected and size != (heads, *shape)):
                raise InputError(
                    f"bias must have shape (heads, update cells, sensor cells) = {expected}, "
                    f"got {size}"
                )
            table = table if table.ndim == 4 else table[:, None]
            biases.append(F.pad(table, (self.global_tokens, 0)) if self.global_tokens else table)
        return (*biases, None) if self.global_tokens else tuple(biases)  # global tokens get none

    def flat_biases(self, biases: Biases) -> Tensor:
        """`(heads, entries)`: the tables of every kernel and variant, end to end."""
        kernels = [bias for bias in biases if bias is not None]
        flat = [
            bias.expand(-1, shape.variants, -1, -1).flatten(1)
            for bias, shape in zip(kernels, self.kernel_shapes(), strict=True)
        ]
        return torch.cat(flat, dim=1) if flat[1:] else flat[0]

    def bias_on_edges(self, biases: Biases) -> Tensor:
        flat = self.flat_biases(biases)
        place = tables.edge_table(self.layout, flat.device)[2]
        return F.pad(flat, (0, self.global_tokens * self.sensors))[:, place]

    def describe(self, side: str) -> str:
        if not self.pattern:
            return super().describe(side)
        grid = by(self.sensor_grid if side == "sensor" else self.grid)
        leaders = f" with {self.global_tokens} global tokens" if self.global_tokens else ""
        return f"the graph's {grid} {'' if self.one_set else side + ' '}grid{leaders}"


def lay_out(
    pattern: str, grid: Sequence[int], sensor_grid: Sequence[int] | None, global_tokens: int
) -> Tiles:
    """`pattern`, which is JSON or "" for full attention, on one grid or between two."""
    grid, sensor_grid, (leaders,) = (
        pinned(grid),
        pinned(sensor_grid or grid),
        pinned([global_tokens]),
    )
    tables.kernel_shapes((pattern, grid, sensor_grid, leaders))  # refuses a grid that cannot fit
    return Tiles(
        pattern=pattern,
        sensors=leaders + math.prod(sensor_grid),
        updates=leaders + math.prod(grid),
        grid=grid,
        sensor_grid=sensor_grid,
        global_tokens=leaders,
        apart=grid != sensor_grid,
        causal_axes=tables.causal_axes(pattern),
    )


def _listed(layout: Layout, device: torch.device) -> EdgeList:
    sensor, update = tables.edge_table(layout, device)[:2]
    return EdgeList(sensor, update, sensor.size(0), origin=layout, plans=Plans())


_kept_list = planned(_listed)


@planned
def _degrees(layout: Layout, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return Grouped.degrees(lay_out(*layout), device, dtype)
