"""Setting up the kernels of patterns, chosen tiles and edge lists.

A weighted sum's gradient is the same sum along the sensors' walk, and an edge's score and its
weight are each other's gradients. So only a softmax has backward kernels.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends.fused import new_features, new_rows
from graphattn.core.backends.inputs import BlockInputs
from graphattn.core.backends.triton import blocks as patterns
from graphattn.core.backends.triton import tile_kernels as kernels
from graphattn.core.backends.triton import walks
from graphattn.core.backends.triton.blocks import Walk
from graphattn.core.backends.triton.launch import (
    Numbers,
    block_size,
    blocks,
    features,
    launch,
    numbers,
    precision,
    varying,
)
from graphattn.core.backends.triton.tile_kernels import Kept, Results
from graphattn.core.backends.triton.tile_pairs import Job, Side
from graphattn.core.backends.triton.tile_tasks import Lists
from graphattn.core.forms import tables


@dataclass
class Inputs(BlockInputs):
    """The sensors' tensors have equally many heads. An edge list's `graph` is sorted by update."""

    by_sensor: Sequence[Tensor] = ()
    on_pairs: Tensor | None = None
    """`(batch or 1, heads or 1, …)`: a value for each edge, or the flattened position biases."""
    numbered: str = ""
    """Which of the two, as in `blocks.walk`."""


@dataclass(frozen=True)
class TilePlan:
    """What a kernel is compiled for, beside which of its arguments are None."""

    rows: int
    columns: int
    chunk: int
    chunks: int
    span: int = 1
    """How many partners an entry stands for."""
    width: int = 1
    """How many values on pairs an entry has."""
    softmax: bool = False
    precision: str = "tf32"

    @property
    def warps(self) -> int:
        """One for a tensor core's 16 rows, so that no softmax crosses warps."""
        return self.rows // 16


def new_results(x: Inputs) -> list[Tensor]:
    """The output, and for a softmax its notes."""
    if x.v is None:
        assert x.q is not None
        edges = x.graph[-1].shape[-1] if x.graph else tables.edge_count(x.laid)
        return [x.q.new_empty(x.q.shape[0], x.heads, edges)]
    out = new_rows(x.v, x.heads, x.updates)
    notes = [out.new_empty((*out.shape[:2], 2 * x.updates), dtype=torch.float32)]
    return [out, *notes] if x.softmax else [out]


def forward(x: Inputs) -> list[Tensor]:
    if x.v is None:
        return [_Pass(x, False, x.q, x.k).edge_scores()]
    results = new_results(x)
    notes = results[1] if x.softmax else None
    _Pass(x, False, x.q, x.k, None, x.v).sums(kernels.forward, None, results[0], notes)
    return results


def backward(
    x: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    if x.softmax:
        return _softmax_backward(x, d_out, kept, "on_pairs" in wanted)
    found = {}
    if x.v is None:
        x = replace(x, on_pairs=d_out.float())
    for name, by_sensor, values in (("q", False, x.k), ("k", True, x.q), ("v", True, d_out)):
        if name in wanted:
            given = getattr(x, name)
            rows = new_rows(given, x.heads, given.shape[2])
            sides = (values, None) if by_sensor else (None, values)
            _Pass(x, by_sensor, None, None, *sides).sums(kernels.forward, None, rows)
            found[name] = _of_groups(rows, given)
    if x.on_pairs is not None and "on_pairs" in wanted:
        d_weights = _Pass(replace(x, on_pairs=None), False, d_out, x.v).edge_scores()
        found["on_pairs"] = _of_planes(d_weights, x.on_pairs)
    return found


def _softmax_backward(
    x: Inputs, d_out: Tensor, kept: Sequence[Tensor], wants_pairs: bool
) -> dict[str, Any]:
    assert x.v is not None
    out, notes = kept
    means = notes.new_empty(*notes.shape[:2], x.updates)
    given: list[Tensor | None] = [term[..., None] for term in x.terms] if x.terms else [x.q, x.k]
    dq, dk, dv = (
        None if like is None else new_rows(like, x.heads, like.shape[2]) for like in (*given, x.v)
    )
    known = Kept(features(out), numbers(notes), numbers(means))
    first, d_pairs = _Pass(x, False, x.q, x.k, d_out, x.v), None
    if x.on_pairs is not None:
        d_pairs = first.new_pairs() if wants_pairs else d_out.new_empty(1, 1, first.plan.width)
    more = known, _some(first.of_pairs, d_pairs), varying(wants_pairs)
    first.sums(kernels.updates_backward, dq, more=more)
    found: dict[str, Any] = {}
    if x.on_pairs is not None and d_pairs is not None and wants_pairs:
        found["on_pairs"] = first.in_order(_of_planes(d_pairs, x.on_pairs))
    del first, more, d_pairs
    _Pass(x, True, x.q, x.k, d_out, x.v).sums(kernels.sensors_backward, dk, dv, more=(known,))
    for name, rows, like in zip("qkv", (dq, dk, dv), (*given, x.v), strict=True):
        if rows is not None and like is not None:
            found[name] = _of_groups(rows, like)
    if x.terms:
        found["terms"] = [found.pop(name)[..., 0].contiguous() for name in "qk"]
    return found


class _Pass:
    """One walk over the graph, with the features and the values that each side has in it."""

    def __init__(
        self,
        x: Inputs,
        by_sensor: bool,
        q: Tensor | None,
        k: Tensor | None,
        update_values: Tensor | None = None,
        sensor_values: Tensor | None = None,
    ) -> None:
        vectors = [t for t in (q, k, update_values, sensor_values) if t is not None]
        self.x, self.like = x, vectors[0]
        self.walk = walk = _walk(x, by_sensor, self.like.device)
        self.plan = _plan(walk, self.like.dtype, max(t.shape[3] for t in vectors), x.softmax)
        entries, count = walk.partners.shape[2], len(walk.own)
        # Such runs take about as long to walk as a hub's pieces take to join.
        run = (math.isqrt(entries // walk.columns) // 2 + 2) * walk.columns if walk.skewed else None
        self.run, self.extras = run, 0 if run is None else entries // run + 1
        self.planes = len(self.like) * x.heads
        self.programs = self.planes * (self.extras + count)
        lists = Lists(
            walk.own,
            numbers(walk.begin),
            numbers(walk.end),
            numbers(walk.partners),
            _some(numbers, walk.bits),
            walk.cells,
            varying(x.heads),
            varying(count),
            varying(self.extras),
            _some(varying, run),
        )
        updates, sensors = _side(x, 0, q, update_values), _side(x, 1, k, sensor_values)
        self.job = Job(
            *((sensors, updates) if by_sensor else (updates, sensors)),
            lists,
            _some(self.of_pairs, self._on_pairs(by_sensor)),
            x.scale,
            varying(x.self_loops),
            varying(x.threshold + 2**32),
            1 / (1 - x.rate) if x.rate < 1 else 0.0,
        )

    def sums(
        self,
        kernel: Any,
        d_features: Tensor | None,
        values: Tensor | None = None,
        notes: Tensor | None = None,
        more: tuple[Any, ...] = (),
    ) -> None:
        """Have `kernel` fill these tensors."""
        whole = Results(_some(features, d_features), _some(features, values), _some(numbers, notes))
        spare = Results(None, None, None)
        if self.extras:
            room = (len(self.like), self.x.heads, self.extras * self.plan.rows)
            new = functools.partial(self.like.new_empty, dtype=torch.float32)
            spare = Results(
                _some(lambda t: features(new(*room, t.shape[3])), d_features),
                _some(lambda t: features(new(*room, t.shape[3])), values),
                _some(lambda t: numbers(new(*room, 2).flatten(2)), notes),
            )
        self._launch(kernel, (self.programs, self.plan.chunks), self.job, whole, spare, *more)
        plan = TilePlan(self.plan.rows, 0, self.plan.chunk, self.plan.chunks)
        lists = self.job.lists._replace(bits=None)
        for sums, pieces in zip(whole[:2], spare[:2], strict=True):
            if pieces is not None:
                arguments = lists, sums, pieces, whole.notes, spare.notes
                grid = (self.planes * self.extras,)
                launch(kernels.join, grid, self.like.device, *arguments, plan, warps=plan.warps)

    def edge_scores(self) -> Tensor:
        pairs = self.new_pairs()
        self._launch(kernels.edge_scores, (self.programs,), self.job, self.of_pairs(pairs))
        return self.in_order(pairs)

    def new_pairs(self) -> Tensor:
        assert self.walk.numbers is not None
        return self.like.new_empty(len(self.like), self.x.heads, self.walk.numbers.numel())

    def of_pairs(self, pairs: Tensor) -> Numbers:
        width = self.plan.width
        return numbers(pairs.unflatten(2, (pairs.shape[2] // width, width)))

    def in_order(self, pairs: Tensor) -> Tensor:
        """From a value for each pair to one for each edge, or to sums for the position biases."""
        x = self.x
        if x.kind == "edges":
            return pairs
        if x.numbered == "edge":
            return pairs.index_select(2, patterns.slot_of_edge(x.laid, pairs.device))
        slots, starts = patterns.slots_of_bias(x.laid, pairs.shape[1], pairs.device)
        listed = pairs.index_select(2, slots).flatten()
        sums = torch.segment_reduce(listed, "sum", offsets=starts, unsafe=True, initial=0)
        return sums.view(1, pairs.shape[1], -1)

    def _on_pairs(self, by_sensor: bool) -> Tensor | None:
        """The reverse of `in_order`. A kernel reads it in vectors, where a lookup would be slow."""
        values, places = self.x.on_pairs, self.walk.numbers
        if values is None or places is None:
            return None
        if self.x.numbered == "bias" and self.x.global_tokens:
            values = F.pad(values, (0, 1))
        if by_sensor or self.x.kind != "edges":
            values = values.index_select(2, places.flatten())
        return values

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        plan, options = self.plan, {}
        narrow = self.like.dtype != torch.float32 and plan.chunks == 1
        if narrow and max(plan.chunk, plan.columns) <= 32 and not (self.x.terms or self.x.keys):
            options["maxnreg"] = 128  # small blocks wait for memory, so more should be resident
        if narrow and plan.rows == 64 and plan.width == 1 and plan.chunk <= 64:
            options["num_stages"] = 3  # a step's nodes, and then their rows, are fetched ahead
        launch(kernel, grid, self.like.device, *arguments, plan, warps=plan.warps, **options)


def _walk(x: Inputs, by_sensor: bool, device: torch.device) -> Walk:
    if x.kind == "chosen":
        return walks.of_chosen(x.graph, by_sensor, x.updates, x.sensors)
    if x.kind == "edges":
        return walks.of_edges(x.by_sensor if by_sensor else x.graph)
    return patterns.walk(x.laid, by_sensor, x.numbered, device)


def _plan(walk: Walk, dtype: torch.dtype, dim: int, softmax: bool) -> TilePlan:
    """Chunks and steps are as large as the registers hold."""
    chunk = block_size(dim, 256 // dtype.itemsize)
    columns = min(walk.columns, max(2**14 // (chunk * dtype.itemsize**2), 16))
    if walk.own.shape[1] == 16:  # one warp holds all of a step's rows
        columns = min(columns, max(2**11 // (chunk * dtype.itemsize), 16))
    return TilePlan(
        walk.own.shape[1],
        columns,
        chunk,
        blocks(dim, chunk),
        1 if walk.cells is None else walk.cells.shape[1],
        1 if walk.numbers is None else walk.numbers.shape[1],
        softmax,
        precision(dtype),
    )


def _side(x: Inputs, index: int, own: Tensor | None, values: Tensor | None) -> Side:
    """The update side is 0 and the sensors' is 1."""
    terms, keys = (both[index] if both else None for both in (x.terms, x.keys))
    terms = x.key_bias if index and terms is None else terms
    mask, other = (x.sensor_mask, x.update_mask) if index else (x.update_mask, x.sensor_mask)
    if mask is None and other is not None:  # one kernel serves either mask, and both
        mask = other.new_ones(1, x.sensors if index else x.updates)
    mask = None if mask is None else mask[:, None]
    heads = next((t.shape[1] for t in (own, values) if t is not None), x.heads)
    vectors = _some(features, own), _some(features, values)
    scalars = _some(numbers, terms), _some(numbers, mask), _some(numbers, keys)
    return Side(*vectors, *scalars, varying(x.heads // heads))


def _some(change: Any, thing: Any) -> Any:
    return None if thing is None else change(thing)


def _of_groups(rows: Tensor, given: Tensor) -> Tensor:
    """A gradient, summed over the heads that share each of `given`'s."""
    if rows.shape[1] == given.shape[1]:
        return rows
    return torch.sum(rows.unflatten(1, (given.shape[1], -1)), 2, out=new_features(given))


def _of_planes(gradient: Tensor, given: Tensor) -> Tensor:
    """A gradient in float32, summed over the samples and heads that share `given`."""
    shared = [axis for axis in (0, 1) if gradient.shape[axis] != given.shape[axis]]
    return gradient.sum(shared, keepdim=True, dtype=torch.float32) if shared else gradient.float()
