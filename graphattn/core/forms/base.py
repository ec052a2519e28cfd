"""What every form can tell a back end."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from graphattn.core.forms.tables import Laid
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError
from graphattn.patterns.limits import check_limit

MAX_DENSE_NODES = 2**15

Grid = tuple[int, ...]


class Matrices(NamedTuple):
    """A graph as matrices of shape `(…, update, sensor)`."""

    exists: Tensor
    weights: Tensor | None
    """Meaningful only where an edge exists; None on an unweighted graph."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Form:
    """A graph from sensor nodes to update nodes. With one node set, the two sides coincide.

    It is in one of three layouts, `Blocks`, `Edges` or `Ranked`, or has one for each head.
    """

    layout: ClassVar[str]
    """A back end has a path for each."""

    sensors: int
    updates: int
    grid: Grid = ()
    """That of the update nodes after the global tokens, where it is known."""
    sensor_grid: Grid = ()
    global_tokens: int = 0
    causal_axes: tuple[int, ...] = ()
    """The axes of the grid along which no node hears a later one."""
    apart: bool = False
    """Whether the sides are two node sets even if they are of one size."""
    sensor_mask: Tensor | None = None
    """Boolean `(batch or 1, sensors)`, False for padding."""
    update_mask: Tensor | None = None
    unplaced: Tensor | None = None
    """Boolean `(batch or 1, nodes)`: points that are not finite, whose input a layer ignores."""
    values: Tensor | None = None
    """The tensor that its weights are read from, which a layer learns if it is a parameter."""
    from_scores: bool = False
    """Whether its weights come from `q·k`, as Top-k's do, so that `dot` must not count them."""
    source: object = None
    """What blocks come from."""

    @property
    def kind(self) -> str:
        """Its name in messages and in `record_paths`."""
        return self.layout

    @property
    def pattern(self) -> str | None:
        """That which its blocks come from, as JSON, or "" if every node hears every node."""
        return self.source if isinstance(self.source, str) else None

    @property
    def laid(self) -> Laid:
        """The key of a pattern's tables. A form holds none, so they are constants in a trace."""
        assert isinstance(self.source, str)
        (leaders,) = pinned([self.global_tokens])
        return self.source, pinned(self.grid), pinned(self.sensor_grid), leaders

    @property
    def shared(self) -> bool:
        """Whether the whole batch has one edge list."""
        return False

    @property
    def one_set(self) -> bool:
        return self.sensors == self.updates and not self.apart

    @property
    def causal(self) -> bool:
        return len(self.causal_axes) > 0

    @property
    def masked(self) -> bool:
        return self.sensor_mask is not None or self.update_mask is not None

    @property
    def home(self) -> torch.device:
        """Where the form's own tensors are."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple[Form, ...]:
        """The form of each head, if the heads have graphs of their own."""
        return ()

    def with_masks(self, update_mask: Tensor | None, sensor_mask: Tensor | None) -> Self:
        """Without the edges of padding, beside any that it lacks already."""
        update_mask = both(self.update_mask, update_mask)
        sensor_mask = both(self.sensor_mask, sensor_mask)
        if update_mask is self.update_mask and sensor_mask is self.sensor_mask:
            return self
        return dataclasses.replace(self, update_mask=update_mask, sensor_mask=sensor_mask)

    def with_self_loops(self) -> Form:
        raise NotImplementedError

    def of_head(self, head: int, heads: int) -> Form:
        """The graph of one of `heads` heads."""
        return self

    def batch_tensors(self) -> dict[str, Tensor]:
        """The form's tensors that have `(batch, heads)` axes, by their name in messages."""
        masks = {"the padding mask": self.update_mask, "the sensors' mask": self.sensor_mask}
        return {name: mask[:, None] for name, mask in masks.items() if mask is not None}

    def planes(self) -> tuple[int, int]:
        """The batch and the heads that the form's tensors span."""
        batch = heads = 1
        for tensor in self.batch_tensors().values():
            batch, heads = (
                batch if tensor.shape[0] == 1 else tensor.shape[0],
                max(heads, tensor.shape[1]),
            )
        return batch, heads

    def matrices(self, device: torch.device) -> Matrices:
        """The graph on `device`, after the padding masks."""
        raise NotImplementedError

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The total weight into each update node and out of each sensor, each `(…, nodes)`."""
        exists, weights = self.matrices(device)
        matrix = exists if weights is None else torch.where(exists, weights, 0)
        return matrix.sum(-1, dtype=dtype), matrix.sum(-2, dtype=dtype)

    def candidates(self) -> float | Tensor:
        """How many sensors each node picked among, if it keeps a share of them; otherwise 1."""
        return 1.0

    def describe(self, side: str) -> str:
        """The `"sensor"` or `"update"` side as messages name it."""
        return "the graph" if self.one_set else f"the graph's {side} side"

    def check_dense(self) -> None:
        nodes = max(self.sensors, self.updates)
        check_limit("the number of nodes in a dense matrix", nodes, MAX_DENSE_NODES)

    def without_padding(self, exists: Tensor) -> Tensor:
        if self.update_mask is not None:
            exists = exists & self.update_mask[:, None, :, None]
        return exists if self.sensor_mask is None else exists & self.sensor_mask[:, None, None, :]

    # The rest is for forms that are `shared`.

    @property
    def origin(self) -> object:
        """Equal for two forms if `arrange` takes the same values for both."""
        return self

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`(sensor, update)`, sorted by update and then by sensor, before the padding masks."""
        raise InputError(
            "this graph differs from sample to sample, so it has no single edge list; "
            "use .neighbours(), .sample(index, head) or .to_dense()"
        )

    def edge_count(self) -> int:
        return len(self.edge_list(self.home)[0])

    def edge_weights(self, device: torch.device) -> Tensor | None:
        """`(…, edges)`, or None on an unweighted graph."""
        self.edge_list(device)
        return None

    def arrange(self, values: Tensor) -> Tensor:
        """From `(edges as they were given, …)` to the order of `edge_list`."""
        check_rows(values, self.edge_count())
        return values

    def live_edges(self, device: torch.device) -> Tensor | None:
        """`(batch, 1, edges)`: which of `edge_list` the padding masks leave."""
        if not self.masked:
            return None
        sensor, update = self.edge_list(device)
        live = both(
            None if self.sensor_mask is None else self.sensor_mask[:, None, sensor],
            None if self.update_mask is None else self.update_mask[:, None, update],
        )
        return live

    def as_matrix(self, per_edge: Tensor) -> Tensor:
        """From `(…, edges)` to `(…, update, sensor)`, with the sum of each pair's edges."""
        sensor, update = self.edge_list(per_edge.device)
        flat = per_edge.new_zeros(*per_edge.shape[:-1], self.updates * self.sensors)
        flat = flat.index_add(-1, update * self.sensors + sensor, per_edge)
        return torch.unflatten(flat, -1, (self.updates, self.sensors))

    def sides(self, masks: bool = True) -> dict[str, Any]:
        """The fields that another form on the same nodes has too."""
        fields = ("sensors", "updates", "grid", "sensor_grid", "global_tokens", "apart")
        padding = ("sensor_mask", "update_mask") if masks else ()
        return {
            name: getattr(self, name) for name in (*fields, "causal_axes", "from_scores", *padding)
        }


def check_rows(values: Tensor, edges: int) -> None:
    if values.ndim == 0 or len(values) != edges:
        raise InputError(
            f"values on edges need one row for each of the {edges:,} edges that the graph was "
            f"given, got shape {tuple(values.shape)}"
        )


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None or first is second:
        return second if first is None else first
    return first & second
