"""The tile form: groups of index tables that the whole batch shares."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.errors import InputError, by, check_count
from graphattn.graphs import tables
from graphattn.graphs.graph import Graph
from graphattn.patterns import Pattern
from graphattn.patterns.limits import check_grid
from graphattn.patterns.loading import as_pattern

Biases = tuple[Tensor | None, ...]
"""For each group, `(heads, variants or 1, update cells, sensor cells)` or None."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TileGraph(Graph):
    """A pattern on a grid. It holds no tables itself; see `graphattn.graphs.tables`."""

    pattern: str
    """The pattern as JSON, or "" when every node hears every node."""
    grid: tuple[int, ...]
    global_tokens: int = 0

    @property
    def weights(self) -> None:
        return None

    def groups(self, device: torch.device) -> tuple[tables.Group, ...]:
        return tables.groups(self.pattern, self.grid, self.global_tokens, device)

    def slot_of_node(self, device: torch.device) -> Tensor:
        return tables.slot_of_node(self.pattern, self.grid, self.global_tokens, device)

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        table = tables.edge_table(self.pattern, self.grid, self.global_tokens, device)
        return table[0], table[1]

    def kernel_shapes(self) -> list[tables.GroupShape]:
        return [
            tables.GroupShape(*shape) for shape in tables.kernel_shapes(self.pattern, self.grid)
        ]

    def group_biases(self, bias: Tensor | Sequence[Tensor], heads: int) -> Biases:
        """A user's bias, checked and laid out as the groups are. Global tokens get none."""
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
            size = tuple(table.shape) if isinstance(table, Tensor) else type(table).__name__
            if not isinstance(table, Tensor) or size not in (expected, (heads, *shape)):
                raise InputError(
                    f"bias must have shape (heads, update cells, sensor cells) = {expected}, "
                    f"got {size}"
                )
            table = table if table.ndim == 4 else table[:, None]
            biases.append(F.pad(table, (self.global_tokens, 0)) if self.global_tokens else table)
        return (*biases, None) if self.global_tokens else tuple(biases)

    def edge_bias(self, biases: Biases) -> Tensor:
        """`(heads, edges)`: the bias of each edge of `edge_list`."""
        kernels = [bias for bias in biases if bias is not None]
        flat = [
            bias.expand(-1, shape.variants, -1, -1).flatten(1)
            for bias, shape in zip(kernels, self.kernel_shapes(), strict=True)
        ]
        table = tables.edge_table(self.pattern, self.grid, self.global_tokens, flat[0].device)
        return F.pad(torch.cat(flat, dim=1), (0, self.global_tokens * self.nodes))[:, table[2]]

    def describe(self) -> str:
        leaders = f" with {self.global_tokens} global tokens" if self.global_tokens else ""
        return f"the graph's {by(self.grid)} grid{leaders}" if self.pattern else "the graph"


def pattern_graph(
    pattern: Pattern | str, grid: int | Sequence[int], global_tokens: int
) -> TileGraph:
    pattern = as_pattern(pattern)
    sizes = check_grid(grid, pattern.ndim)
    return tile_graph(pattern._json, sizes, check_count("global_tokens", global_tokens, 0))


def tile_graph(pattern: str, grid: Sequence[int], global_tokens: int) -> TileGraph:
    # `operator.index` pins sizes that `torch.compile` made symbolic: tables need real ones.
    sizes, leaders = tuple(operator.index(size) for size in grid), operator.index(global_tokens)
    tables.kernel_shapes(pattern, sizes)
    nodes = leaders + math.prod(sizes)
    return TileGraph(nodes=nodes, pattern=pattern, grid=sizes, global_tokens=leaders)
