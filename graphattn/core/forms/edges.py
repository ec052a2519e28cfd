"""The edge layout: any sparse graph, as a sorted list of edges that the whole batch shares."""

import dataclasses
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms.base import Form, Matrices, check_rows
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.heads import one_head
from graphattn.core.tensors.precision import widened
from graphattn.errors import InputError

MAX_NODES = 2**31
ADDED = -1
"""The place, among the edges as they were given, of a self-loop that was added later."""


class NoSuchNode(InputError, IndexError):
    """An `IndexError` too, as in PyG."""


@dataclass(frozen=True, eq=False)
class EdgeList:
    """Edges sorted by update and then by sensor, with any repeats in the order given.

    A form shares it with its masked copies.
    """

    sensor: Tensor
    update: Tensor
    given: int
    """How many edges were given."""
    place: Tensor | None = None
    """Where each edge stood among those; None if they came in this order."""
    starts: Tensor | None = None
    """What `by_update` gives first, if the sort has found it already."""
    repeats: bool = False
    """Whether some edge may come twice."""
    origin: object = field(default_factory=object)
    plans: Plans = field(default_factory=Plans)
    """The edges as other devices and the back ends hold them."""

    def __deepcopy__(self, memo: object) -> "EdgeList":
        return self  # it never changes

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device == self.sensor.device:
            return self.sensor, self.update
        return self.plans.get(device, lambda: (self.sensor.to(device), self.update.to(device)))

    def by_update(self, updates: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where each update node's edges start (and the last one's end), and their sensors."""
        if self.starts is not None and self.starts.device == device:
            return self.starts, self.sensor

        def search() -> tuple[Tensor, Tensor]:
            sensor, update = (nodes.contiguous() for nodes in self.on(device))
            return torch.searchsorted(update, torch.arange(updates + 1, device=device)), sensor

        return self.plans.get(("by update", device), search)

    def looped(self, nodes: int) -> tuple["EdgeList", Tensor]:
        """With every self-loop, and for each edge of that list its number here, or `ADDED`."""
        return self.plans.get("looped", lambda: self._looped(nodes))

    def _looped(self, nodes: int) -> tuple["EdgeList", Tensor]:
        codes, node = (
            codes_of(self.sensor, self.update),
            torch.arange(nodes, device=self.sensor.device),
        )
        before = torch.searchsorted(codes, codes_of(node, node))
        lacking = node[F.pad(codes, (0, 1), value=-1)[before] != codes_of(node, node)]
        slots = before[lacking] + torch.arange(len(lacking), device=node.device)
        number = codes.new_ones(len(codes) + len(lacking)).index_fill(0, slots, 0).cumsum(0) - 1
        number[slots] = ADDED
        sensor, update = (
            _pick(ends, number, 0).index_copy(0, slots, lacking)
            for ends in (self.sensor, self.update)
        )
        place = number if self.place is None else _pick(self.place, number, ADDED)
        looped = dataclasses.replace(
            self, sensor=sensor, update=update, place=place, starts=None, plans=Plans()
        )
        return looped, number


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Edges(Form):
    """`values` is `(edges,)`, or `(batch, heads, edges)` when it is attention."""

    layout: ClassVar[str] = "edges"

    edges: EdgeList
    lookup: Tensor | None = None
    """For weights that learn, and so are read anew at each use: each edge's entry of `values`."""
    kept: Tensor | None = None
    """`(batch, heads, edges)`, 0 for an edge that a sample and head lack. No weight is then 0."""
    lasting: bool = False
    """Whether `values` are planned with `edges`, so that a back end may plan with them too."""

    @property
    def shared(self) -> bool:
        return True

    @property
    def masked(self) -> bool:
        return not (self.kept is None and self.sensor_mask is None and self.update_mask is None)

    @property
    def home(self) -> torch.device:
        return self.edges.sensor.device

    @property
    def origin(self) -> object:
        return self.edges.origin

    def batch_tensors(self) -> dict[str, Tensor]:
        tensors = super().batch_tensors()
        if self.values is not None and self.values.ndim == 3:
            tensors["the graph's weights"] = self.values
        return tensors

    def of_head(self, head: int, heads: int) -> Form:
        if self.values is None or self.values.ndim < 3:
            return self
        return dataclasses.replace(self, values=one_head(self.values, head, heads))

    def edge_list(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.edges.on(device)

    def edge_weights(self, device: torch.device) -> Tensor | None:
        if self.values is None:
            return None
        if self.lookup is None:
            return self.values.to(device)
        learned = widened(self.values).flatten().to(device)
        return _pick(learned, self.lookup.to(device), 1).clamp(min=0)

    def matrices(self, device: torch.device) -> Matrices:
        """The repeats of an edge add their weights."""
        self.check_dense()
        (sensor, update), weights = self.edge_list(device), self.edge_weights(device)
        exists = torch.zeros(self.updates, self.sensors, dtype=torch.bool, device=device)
        exists[update, sensor] = True
        if weights is None and self.edges.repeats:
            weights = torch.ones(len(sensor), device=device)
        matrix = None if weights is None else self.as_matrix(weights)
        return Matrices(self.without_padding(exists), matrix)

    def live_edges(self, device: torch.device) -> Tensor | None:
        live = super().live_edges(device)
        if self.kept is None:
            return live
        return self.kept != 0 if live is None else (self.kept != 0) & live

    def arrange(self, values: Tensor) -> Tensor:
        check_rows(values, self.edges.given)
        if self.edges.place is None:
            return values
        place = self.edges.place.to(values.device)
        if place.size(0) == self.edges.given:
            return values.index_select(0, place)
        return torch.cat([values.new_zeros(1, *values.shape[1:]), values]).index_select(
            0, place + 1
        )

    def with_self_loops(self) -> Form:
        edges, number = self.edges.looped(self.updates)
        if self.lookup is not None:
            return dataclasses.replace(self, edges=edges, lookup=_pick(self.lookup, number, ADDED))
        values = None if self.values is None else _pick(self.values, number, 1)
        return dataclasses.replace(self, edges=edges, values=values)

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.values is None and not self.masked:
            return self.edges.plans.get((device, dtype), lambda: self._degrees(device, dtype))
        return self._degrees(device, dtype)

    def normalised(self, device: torch.device, dtype: torch.dtype) -> "Edges":
        """An unweighted graph without masks, with each edge divided by the root of its degrees."""

        def plan() -> Tensor:
            (into, out_of), (sensor, update) = self.degrees(device, dtype), self.edge_list(device)
            return (into.index_select(0, update) * out_of.index_select(0, sensor)).rsqrt()

        values = self.edges.plans.get(("normalised", device, dtype), plan)
        return dataclasses.replace(self, values=values, lasting=True)

    def _degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        sensor, update = self.edge_list(device)
        weights = self.edge_weights(device)
        weights = (torch.ones_like(sensor) if weights is None else weights).to(dtype)
        if (live := self.live_edges(device)) is not None:
            weights = weights * live

        def summed(node: Tensor, nodes: int) -> Tensor:
            zeros = weights.new_zeros(*weights.shape[:-1], nodes)
            return zeros.scatter_add(-1, node.expand_as(weights), weights)

        return summed(update, self.updates), summed(sensor, self.sensors)


def codes_of(sensor: Tensor, update: Tensor) -> Tensor:
    """A number for each edge, by which a list is sorted."""
    return update * MAX_NODES + sensor


def earlier(sensor: Tensor, update: Tensor) -> Tensor:
    """For each edge of a sorted list, how often it has come before."""
    codes = codes_of(sensor, update)
    return torch.arange(len(codes), device=codes.device) - torch.searchsorted(codes, codes)


def check_ends(index: Tensor, sensors: int, updates: int) -> None:
    if index.numel() == 0:
        return
    least, most = torch.aminmax(index)
    if int(least) >= 0 and int(most) < min(sensors, updates):
        return
    for side, row, count in (("sensor", index[0], sensors), ("update", index[1], updates)):
        if len(outside := row[(row < 0) | (row >= count)]):
            kind = "node" if sensors == updates else side
            raise NoSuchNode(
                f"in this edge index, {kind} numbers run from 0 to {count - 1}, "
                f"got {int(outside[0])}"
            )


def listed(form: Form, sensor: Tensor, update: Tensor, values: Tensor | None) -> Edges:
    """Sorted edges on the nodes of `form`, without its masks."""
    edges = EdgeList(sensor, update, len(sensor), repeats=True)
    return Edges(**form.sides(masks=False), edges=edges, values=values)


def of_one_sample(form: Form, index: int, head: int) -> Edges:
    def pick(tensor: Tensor, own_axes: int) -> Tensor:
        if tensor.ndim == own_axes:
            return tensor
        for name, place, size in (("sample", index, len(tensor)), ("head", head, tensor.shape[1])):
            if size != 1 and place not in range(-size, size):
                raise InputError(f"the graph has {size} {name}s, so no {name} {place}")
        return tensor[index % len(tensor), head % tensor.shape[1]]

    if not form.shared:
        exists, matrix = form.matrices(form.home)
        update, sensor = pick(exists, 2).nonzero(as_tuple=True)
        return listed(
            form, sensor, update, None if matrix is None else pick(matrix, 2)[update, sensor]
        )
    sensor, update = form.edge_list(form.home)
    values = form.edge_weights(form.home)
    values = None if values is None else pick(values, 1)
    if (live := form.live_edges(form.home)) is not None:
        kept = pick(live, 1)
        sensor, update, values = (
            sensor[kept],
            update[kept],
            None if values is None else values[kept],
        )
    return listed(form, sensor, update, values)


def _pick(values: Tensor, index: Tensor, added: int) -> Tensor:
    """`values[..., index]`, with `added` where the index is `ADDED`."""
    return F.pad(values, (1, 0), value=added).index_select(-1, index + 1)
