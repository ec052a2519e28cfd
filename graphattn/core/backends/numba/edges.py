"""Setting up the kernels of edge lists."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.backends.numba import edge_kernels as kernels
from graphattn.core.backends.numba.attention import ADDITIVE
from graphattn.core.backends.numba.edge_kernels import Features
from graphattn.core.backends.numba.job import (
    NOWHERE,
    Scratch,
    allocate,
    in_vectors,
    ints_at,
    strided,
    whole_vectors,
)
from graphattn.core.backends.numba.launch import Kernel, launch, task_count
from graphattn.core.backends.numba.operands import Tensors
from graphattn.core.backends.numba.pool import new_floats
from graphattn.core.backends.numba.simd import WIDTH

ZERO = torch.zeros(1, 1, 1, dtype=torch.float32, device="cpu")
ONE = ZERO + 1

_TENSORS = [name for name, kind in kernels.Job.__annotations__.items() if kind is Features]
_PACKED_FROM = 8
"""From so many edges a sensor, it pays to copy each head's keys and values next to each other."""
_CACHED_FLOATS = 2**18
_EDGES_AHEAD = 128
_WIDEST_FETCHED = 32
"""The processor streams wider rows faster by itself."""
_MOST_PARTS = 8
"""Each part of a sample and head costs the backward pass one more gradient of its sensors."""


class Inputs(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    """None for the scores themselves."""
    terms: list[Tensor]
    scale: float
    softmax: bool
    self_loops: bool
    keys: list[Tensor]
    threshold: int
    rate: float
    update_mask: Tensor | None
    sensor_mask: Tensor | None
    batch: int
    heads: int

    starts: Tensor
    """Where each update node's edges start in `sensors`, and where the last node's end."""
    sensors: Tensor
    values: Tensor | None
    """Each edge's weight, or what is added to its score."""
    exists: Tensor | None
    """0 for an edge that a sample and head lack."""


def forward(inputs: Inputs) -> list[Tensor]:
    tensors = _Tensors(inputs)
    out = tensors.new_on_edges() if inputs.v is None else tensors.new_for_updates(tensors.v)
    tensors.launch(kernels.forward, out=out)
    return [out if inputs.v is None else tensors.output(out)]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    tensors = _Tensors(inputs._replace(values=d_out) if inputs.v is None else inputs)
    q, k = (None, None) if {"q", "k", "terms"}.isdisjoint(wanted) else (tensors.q, tensors.k)
    v = tensors.v if "v" in wanted else None
    if q is not None and tensors.score == ADDITIVE:
        dq = new_floats(*q.shape)  # in which two heads' numbers share no cache line
        (dk,), (dv,) = tensors.new_sums(k), tensors.new_sums(v)
    else:
        dq, (dk, dv) = tensors.new_for_updates(q), tensors.new_sums(k, v)
    d_values = tensors.new_on_edges() if "values" in wanted else None
    out = None if inputs.v is None else in_vectors(d_out)
    tensors.launch(kernels.backward, out=out, d_values=d_values, dq=dq, dk=dk, dv=dv)
    dk, dv = (None if x is None else _of_all_parts(x, inputs.batch) for x in (dk, dv))
    return tensors.gradients(wanted, q=dq, k=dk, v=dv, values=d_values)


def features(x: Tensor | None, heads: int) -> Features:
    """Rows `(batch, heads, nodes, dim)`, or one number a node or edge, which may serve for all."""
    if x is None:
        return Features(NOWHERE, 0)
    at = strided(x, heads)
    return Features(at if x.shape[2] > 1 else at._replace(node=0), x.shape[3] if x.ndim > 3 else 1)


def as_numbers(mask: Tensor | None) -> Tensor:
    return ONE if mask is None else mask[:, None].float()


def room(
    tasks: int, starts: Tensor, **others: tuple[int, int]
) -> tuple[Tensor, dict[str, Scratch]]:
    """Scratch memory for the edges of any one node."""
    longest = whole_vectors(int(starts.diff().max())) + WIDTH
    lists = dict.fromkeys(("heard_sensors", "heard_edges"), (longest, 0))
    return allocate(tasks, numbers=(4, longest), **lists, **others)


class _Tensors(Tensors):
    def __init__(self, inputs: Inputs) -> None:
        heard = inputs.k if inputs.v is None else inputs.v
        assert heard is not None
        super().__init__(inputs, len(inputs.starts) - 1, heard.shape[2])
        self.tasks, self.parts = _division(self.batch * self.heads)
        packing = len(inputs.sensors) >= _PACKED_FROM * self.sensors
        if inputs.terms:
            self.k, (self.v,) = inputs.terms[1].contiguous()[..., None], _rows(packing, self.v)
        else:
            (self.q,), (self.k, self.v) = _rows(False, self.q), _rows(packing, self.k, self.v)

    def new_on_edges(self) -> Tensor:
        return new_floats(self.batch, self.heads, len(self.inputs.sensors)).zero_()

    def new_sums(self, *likes: Tensor | None) -> list[Tensor | None]:
        """Zeroed gradients of sensors' rows, side by side, for each part and each head."""
        widths = [0 if like is None else like.shape[3] for like in likes]
        joined = new_floats(self.parts * self.batch, self.heads, self.sensors, sum(widths)).zero_()
        return [own if own.shape[3] else None for own in joined.split(widths, 3)]

    def launch(self, kernel: Kernel, **results: Tensor | None) -> None:
        x = self.inputs
        plain = all(own is None for own in (x.values, x.exists, x.update_mask, x.sensor_mask))
        tensors = results | {
            "real_updates": as_numbers(x.update_mask),
            "real_sensors": as_numbers(x.sensor_mask),
            "kept": ONE if x.exists is None else x.exists,
            "values": (ONE if self.q is None else ZERO) if x.values is None else x.values,
            "q": self.q,
            "k": self.k,
            "v": self.v,
        }
        rows: dict[str, Any] = {name: features(tensors.get(name), x.heads) for name in _TENSORS}
        _memory, scratch = room(self.tasks, x.starts)
        rows.update(scratch)
        uncached = self.sensors * (self.key_dim + self.value_dim) > _CACHED_FLOATS
        narrow = max(self.key_dim, self.value_dim) <= _WIDEST_FETCHED
        job = kernels.Job(
            tasks=self.tasks,
            batch=self.batch,
            heads=self.heads,
            parts=self.parts,
            updates=self.updates,
            starts=ints_at(x.starts),
            sensors=ints_at(x.sensors),
            sifts=int(not (plain and x.self_loops and x.v is not None)),
            self_loops=int(x.self_loops),
            edges_ahead=_EDGES_AHEAD if uncached and narrow else 0,
            score=self.score,
            scale=x.scale,
            softmax=int(x.softmax),
            dropout=self.dropout(),
            **rows,
        )
        launch(kernel, job)


def _division(planes: int) -> tuple[int, int]:
    """How many tasks share so many samples × heads, and into how many parts they cut each."""
    threads = task_count(planes * _MOST_PARTS)

    def duration(parts: int) -> float:
        return math.ceil(planes * parts / threads) / parts * (1 + parts / 20)

    parts = min(range(1, _MOST_PARTS + 1), key=duration)
    return task_count(planes * parts), parts


def _rows(packing: bool, *tensors: Tensor | None) -> list[Tensor | None]:
    """In whole vectors. Packed, a node's rows lie together and other heads' are out of the way."""
    own = [in_vectors(x) for x in tensors if x is not None]
    widths = [x.shape[3] for x in own]
    if packing and own[0].stride(2) != sum(widths) and own[0].shape[:3] == own[-1].shape[:3]:
        copies = new_floats(*own[0].shape[:3], sum(widths)).split(widths, 3)
        own = [copy.copy_(x) for copy, x in zip(copies, own, strict=True)]
    return [None if x is None else own.pop(0) for x in tensors]


def _of_all_parts(sums: Tensor, batch: int) -> Tensor:
    first, *others = torch.split(sums, batch)
    for other in others:
        first += other
    return first
