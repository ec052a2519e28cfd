"""Setting up the kernels of edge lists."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.backends.numba import edge_kernels as kernels
from graphattn.backends.numba.edge_kernels import ADDITIVE, DOT, Dropout, Features
from graphattn.backends.numba.job import (
    NOWHERE,
    Scratch,
    allocate,
    ints_at,
    strided,
    trimmed,
    whole_vectors,
)
from graphattn.backends.numba.launch import Kernel, launch, task_count
from graphattn.backends.numba.pool import new_features
from graphattn.backends.numba.simd import WIDTH

ZERO = torch.zeros(1, 1, 1, dtype=torch.float32, device="cpu")
ONE = ZERO + 1

_TENSORS = [name for name, kind in kernels.Job.__annotations__.items() if kind is Features]
_PACKED_FROM = 8
"""From so many edges a sensor, it pays to copy each head's keys and values next to each other."""
_CACHED_FLOATS = 2**18
_EDGES_AHEAD = 32
_MOST_PARTS = 8
"""Each part of a sample and head costs the backward pass one more gradient of its sensors."""


class Inputs(NamedTuple):
    q: Tensor | None
    """The queries, or an additive score's update terms with a last axis of 1; `k` likewise."""
    k: Tensor | None
    v: Tensor | None
    """Without it, the result is the scores."""
    values: Tensor | None
    """Each edge's weight, or what is added to its score."""
    starts: Tensor
    sensors: Tensor
    kept: Tensor | None
    """0 for an edge that a sample and head lack."""
    update_mask: Tensor | None
    sensor_mask: Tensor | None
    update_keys: Tensor | None
    sensor_keys: Tensor | None
    threshold: int
    gain: float
    heads: int
    score: int
    scale: float
    softmax: bool
    self_loops: bool


def forward(inputs: Inputs) -> list[Tensor]:
    setup = _Setup(inputs)
    if inputs.v is None:
        scores = setup.new_on_edges()
        setup.launch(kernels.forward, out=scores)
        return [scores]
    out = new_features(setup.of_updates(whole_vectors(inputs.v.shape[3])))
    setup.launch(kernels.forward, out=out)
    return [trimmed(out, setup.of_updates(inputs.v.shape[3]))]


def backward(
    inputs: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Tensor]:
    setup = _Setup(inputs._replace(values=d_out) if inputs.v is None else inputs)
    scored = "q" in wanted or "k" in wanted
    sums = setup.new_sums([name for name, own in (("k", scored), ("v", "v" in wanted)) if own])
    if inputs.v is not None:
        sums["out"] = _in_vectors(d_out)
    if scored:
        q = setup.tensors["q"]  # single numbers of two heads must not share a cache line
        sums["dq"] = new_features(q) if inputs.score == DOT else new_rows(*q.shape)
    if "values" in wanted:
        sums["d_values"] = setup.new_on_edges()
    setup.launch(kernels.backward, **sums)
    gradients = {}
    for name in wanted:
        like = getattr(inputs, name)
        if name == "values":
            gradients[name] = sums["d_values"].sum_to_size(like.shape)
        elif name == "q" and inputs.score == DOT:
            gradients[name] = trimmed(sums["dq"], like)
        else:
            gradients[name] = _joined(sums["d" + name], like)
    return gradients


def new_rows(batch: int, heads: int, *shape: int) -> Tensor:
    """A contiguous tensor, from idle memory if there is some."""
    like = ZERO.expand(1, 1, 1, batch * heads * math.prod(shape))
    return new_features(like).view(batch, heads, *shape)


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


class _Setup:
    """The tensors as the kernels read them. It keeps any copies alive while they do."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = x = inputs
        rows = {"k": x.k if x.score == DOT else None, "v": x.v}
        wide = {name: tensor for name, tensor in rows.items() if tensor is not None}
        self.batch, _, self.sensors, _ = next(iter(wide.values())).shape
        self.tasks, self.parts = _division(self.batch * x.heads)
        self.tensors = {name: _in_vectors(tensor) for name, tensor in wide.items()}
        floats = self.sensors * sum(tensor.shape[3] for tensor in self.tensors.values())
        self.edges_ahead = _EDGES_AHEAD if floats > _CACHED_FLOATS else 0
        if len(x.sensors) >= _PACKED_FROM * self.sensors:
            self.tensors = _packed(self.tensors)
        if x.q is not None and x.k is not None:
            additive = {"q": x.q, "k": x.k.contiguous()}
            self.tensors |= additive if x.score == ADDITIVE else {"q": _in_vectors(x.q)}
        plain = all(tensor is None for tensor in (x.values, x.kept, x.update_mask, x.sensor_mask))
        self.sifts = not (plain and x.self_loops and x.v is not None)
        self.tensors |= {
            "values": (ONE if x.q is None else ZERO) if x.values is None else x.values,
            "kept": ONE if x.kept is None else x.kept,
            "real_updates": as_numbers(x.update_mask),
            "real_sensors": as_numbers(x.sensor_mask),
        }

    def of_updates(self, dim: int) -> Tensor:
        """A tensor of no memory, which stands for the shape of a result."""
        return ZERO.expand(self.batch, self.inputs.heads, len(self.inputs.starts) - 1, dim)

    def new_on_edges(self) -> Tensor:
        return new_rows(self.batch, self.inputs.heads, len(self.inputs.sensors)).zero_()

    def new_sums(self, names: list[str]) -> dict[str, Tensor]:
        """The gradients of `k` or `v` for each part, with their wide rows next to each other."""
        widths = {"d" + name: self.tensors[name].shape[3] for name in names}
        shape = (self.parts * self.batch, self.inputs.heads, self.sensors)
        sums = {"dk": new_rows(*shape, widths.pop("dk")).zero_()} if widths.get("dk") == 1 else {}
        joined = new_rows(*shape, sum(widths.values())).zero_()
        return sums | dict(zip(widths, joined.split(list(widths.values()), 3), strict=False))

    def launch(self, kernel: Kernel, **results: Tensor) -> None:
        x, tensors = self.inputs, self.tensors | results
        _memory, scratch = room(self.tasks, x.starts)
        keys: list[Tensor | None] = [None, None]
        if x.update_keys is not None and x.sensor_keys is not None:
            keys = [
                key.contiguous().view(torch.float32)
                for key in (x.update_keys, x.sensor_keys[None, None])
            ]
        rows: dict[str, Any] = {name: features(tensors.get(name), x.heads) for name in _TENSORS}
        job = kernels.Job(
            tasks=self.tasks,
            batch=self.batch,
            heads=x.heads,
            parts=self.parts,
            updates=len(x.starts) - 1,
            starts=ints_at(x.starts),
            sensors=ints_at(x.sensors),
            sifts=int(self.sifts),
            self_loops=int(x.self_loops),
            edges_ahead=self.edges_ahead,
            score=x.score,
            scale=x.scale,
            softmax=int(x.softmax),
            dropout=Dropout(x.threshold, x.gain, *map(strided, keys)),
            **rows | scratch,
        )
        launch(kernel, job)


def _division(planes: int) -> tuple[int, int]:
    """How many tasks share so many samples × heads, and into how many parts they cut each."""
    threads = task_count(planes * _MOST_PARTS)

    def duration(parts: int) -> float:
        return math.ceil(planes * parts / threads) / parts * (1 + parts / 20)

    parts = min(range(1, _MOST_PARTS + 1), key=duration)
    return task_count(planes * parts), parts


def _in_vectors(x: Tensor) -> Tensor:
    """`x` with contiguous rows of whole vectors. Usually that takes no copy."""
    if missing := -x.shape[3] % WIDTH:
        return F.pad(x, (0, missing)).contiguous()
    return x if x.stride(3) == 1 else x.contiguous()


def _packed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies in which a node's rows share a page of memory, and other heads' are out of the way."""
    parts = list(tensors.values())
    widths = [part.shape[3] for part in parts]
    if parts[0].stride(2) == sum(widths) or parts[0].shape[:3] != parts[-1].shape[:3]:
        return tensors
    joined = new_rows(*parts[0].shape[:3], sum(widths))
    copies = zip(tensors.items(), joined.split(widths, 3), strict=True)
    return {name: copy.copy_(part) for (name, part), copy in copies}


def _joined(sums: Tensor, like: Tensor) -> Tensor:
    """The gradient of `like`, from one for each part and each head of the output."""
    batch, heads, _, dim = like.shape
    groups = sums[..., :dim].unflatten(1, (heads, -1)).split(batch)
    first, *others = (term for group in groups for term in group.unbind(2))
    if not others:
        return new_features(like).copy_(first)
    total = torch.add(first, others[0], out=new_features(like))
    for other in others[1:]:
        total += other
    return total
