"""Setting up the kernels of edge lists."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.backends import fused
from graphattn.core.backends.inputs import CallInputs
from graphattn.core.backends.kernel import FEATURES
from graphattn.core.backends.numba import edge_kernels as kernels
from graphattn.core.backends.numba.edge_features import CHUNK
from graphattn.core.backends.numba.edge_kernels import DOT, LEAKY, TERMS, Job
from graphattn.core.backends.numba.edge_steps import Features
from graphattn.core.backends.numba.gathered import GROUPS, lanes_for
from graphattn.core.backends.numba.job import FloatsAt, allocate, in_vectors, ints_at, whole_vectors
from graphattn.core.backends.numba.launch import Kernel, launch, task_count
from graphattn.core.backends.numba.operands import narrowed, summed
from graphattn.core.backends.numba.pool import new_features, new_floats
from graphattn.core.backends.numba.simd import LINE, WIDTH

_ABSENT = Features(FloatsAt(0), 0, 0, 0, 1, 0, 0)
_NO_TENSORS = {name: _ABSENT for name, kind in Job.__annotations__.items() if kind is Features}
_OF_SCORES = frozenset(["q", "k", "vector", "features", "to_keys"])
_COLUMNS = {"to_keys": "key_columns", "to_values": "value_columns"}
_CACHED_FLOATS = 2**21
"""More than so many in the sensors' rows and their gradients are fetched ahead."""
_EDGES_AHEAD = 32
_FLOATS_OF_A_TASK = 2**16
_MOST_PARTS = 8
"""Each part costs the backward pass one more gradient of the sensors."""
_DENSE = 16
"""From so many edges a sensor, it pays to copy each task's heads next to each other."""
_LONG_ROWS = 8 * WIDTH
"""The floats of a sensor's keys and values, in the heads of one task."""
_FEW_EDGES = 2**14


@dataclass
class Inputs(CallInputs):
    """Tensors may have fewer samples and heads. Beside a `q`, `k` is None if it is `v`."""

    starts: Tensor
    """Where each update node's edges start in `sensor`, and where the last node's end."""
    sensor: Tensor
    values: Tensor | None
    """Each edge's weight, or what is added to its score."""
    exists: Tensor | None
    """0 for an edge that a sample and head lack."""
    score: int = kernels.NO_SCORE
    slope: float = 0.0
    vector: Tensor | None = None
    features: Tensor | None = None
    to_keys: Tensor | None = None
    """`(1, heads, dim, edge_dim)`."""
    to_values: Tensor | None = None
    one_matrix: bool = False
    """Whether `to_keys` serves the values too."""


def forward(x: Inputs) -> list[Tensor]:
    walk = _Walk(x, backward=False)
    if x.v is None:
        out = walk.new_on_edges()
    else:
        out = walk.new_rows(x.batch, walk.updates, walk.tensors["v"].shape[3])
    walk.launch(kernels.forward, out=out)
    return [out if x.v is None else narrowed(_unpacked(out), x.v.shape[3])]


def backward(
    x: Inputs, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
) -> dict[str, Any]:
    walk = _Walk(x, backward=True)
    names = set(wanted)
    if x.q is not None and (names & _OF_SCORES or ("v" in names and x.k is None)):
        names |= {"q", "v" if x.k is None else "k"} | (set() if x.vector is None else {"vector"})
    sums = {f"d_{name}": walk.new_gradient(name) for name in names}
    if x.k is None and "q" in names:
        sums["d_k"] = sums["d_v"]
    if x.one_matrix and "to_keys" in names:
        sums["d_to_values"] = sums["d_to_keys"]
    walk.launch(kernels.backward, out=d_out if x.v is None else in_vectors(d_out), **sums)
    return {name: _fitted(sums[f"d_{name}"], name, x) for name in wanted}


def new_results(x: Inputs) -> list[Tensor]:
    if x.v is None:
        return [x.starts.new_empty(x.batch, x.heads, x.sensor.size(0), dtype=torch.float32)]
    return [fused.new_rows(x.v, x.heads, x.updates)]


def features(x: Tensor | None, heads: int) -> Features:
    """Rows `(batch, heads, nodes, dim)`, or one number a node or edge, or `_packed` rows."""
    if x is None:
        return _ABSENT
    size, stride = x.shape, x.stride()
    if len(size) == 5:
        batch = stride[0] if size[0] > 1 else 0
        return Features(
            FloatsAt(x.data_ptr()), batch, stride[1], stride[2], size[3], stride[3], size[4]
        )
    return Features(
        FloatsAt(x.data_ptr()),
        stride[0] if size[0] > 1 else 0,
        stride[1] if size[1] > 1 else 0,
        stride[2],
        heads // size[1] if size[1] > 1 else 1,
        0,
        size[3] if len(size) > 3 else 1,
    )


def as_numbers(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[:, None].float()


def room(
    tasks: int, starts: Tensor, edges: int, heads: int, least: int, **others: tuple[int, int]
) -> tuple[Tensor, dict[str, Any]]:
    """Scratch memory for the edges of any one node, with lists of at `least` that length."""
    longest = edges if edges < _FEW_EDGES else int(starts.diff().max())
    longest = whole_vectors(max(longest, least)) + WIDTH
    numbers = kernels.NUMBER_ROWS, longest * lanes_for(heads)
    return allocate(tasks, lists=(3 * longest, 0), numbers=numbers, **others)


class _Walk:
    """The tensors as the kernels read them, and how the work is shared."""

    def __init__(self, x: Inputs, backward: bool) -> None:
        self.x, self.updates, self.edges = x, x.starts.shape[0] - 1, x.sensor.shape[0]
        self.tensors = tensors = _tensors(x)
        heard = [tensors[name] for name in ("k", "v") if name in tensors]
        self.sensors, self.width = heard[0].shape[2], x.heads * sum(t.shape[3] for t in heard)
        work = x.batch * (self.edges + self.updates) * self.width
        threads = task_count(work // _FLOATS_OF_A_TASK)

        shares = [x.heads // t.shape[1] for t in tensors.values() if 1 < t.shape[1] < x.heads]
        alike = math.gcd(x.heads, *shares) if x.exists is None else 1
        self.group = max(group for group in GROUPS if alike % group == 0)
        self.cached = self.sensors * self.width * (1 + backward) <= _CACHED_FLOATS
        packs = x.score in (DOT, LEAKY) and not shares and self.edges >= _DENSE * self.sensors
        while backward and (packs or not self.cached) and self._halves(threads, packs):
            self.group //= 2
        self.packs = backward and packs and self.group < x.heads
        for name in ("k", "v") if self.packs else ():
            if name in tensors and tensors[name].shape[1] == x.heads:
                same = name == "v" and x.k is None
                tensors[name] = tensors["k"] if same else _packed(tensors[name], self.group)
        runs = x.batch * x.heads // self.group
        self.parts = _parts(runs, threads) if backward else threads // math.gcd(runs, threads)
        self.tasks = min(threads, runs * self.parts)

    def _halves(self, threads: int, packs: bool) -> bool:
        """Tasks that take other heads need no parts, but two parts are faster than short rows."""
        runs, half = self.x.batch * self.x.heads // self.group, self.group // 2
        long = packs and half * self.width // self.x.heads >= _LONG_ROWS
        return self.group % 2 == 0 and runs * (1 if long else 2) < threads

    def new_on_edges(self) -> Tensor:
        return new_floats(self.x.batch, self.x.heads, self.edges).zero_()

    def new_rows(self, samples: int, nodes: int, dim: int, packed: bool = False) -> Tensor:
        """They are also packed where two tasks would otherwise share cache lines."""
        heads, group = self.x.heads, self.group
        if packed or (group < heads and group * dim < LINE):
            return new_floats(samples, heads // group, nodes, group, dim)
        return new_features(samples, heads, nodes, dim)

    def new_gradient(self, name: str) -> Tensor:
        x = self.x
        if name == "values":
            return self.new_on_edges()
        rows, dim = self.tensors[name].shape[2], self.tensors[name].shape[-1]
        if name == "features":
            return new_floats(x.batch, x.heads // self.group, rows, dim).zero_()
        if name == "q":
            return self.new_rows(x.batch, rows, dim)
        if name in _COLUMNS:
            return new_floats(self.parts * x.batch, dim, x.heads, rows).zero_().transpose(1, 2)
        return self.new_rows(self.parts * x.batch, rows, dim, self.packs).zero_()

    def launch(self, kernel: Kernel, **results: Tensor) -> None:
        x, tensors = self.x, self.tensors | results
        rows: dict[str, Any] = _NO_TENSORS | {
            name: features(own, x.heads) for name, own in tensors.items()
        }
        count = 0 if x.features is None else x.features.shape[3]
        dim = max(rows["k"].dim, rows["v"].dim) if count else 0
        widest = max(2 * CHUNK * dim, rows["k"].dim, rows["v"].dim, rows["features"].dim)
        sizes = self.edges, self.group, max(count, dim)
        _memory, scratch = room(self.tasks, x.starts, *sizes, rows=(3, self.group * widest))
        job = Job(
            tasks=self.tasks,
            batch=x.batch,
            groups=x.heads // self.group,
            heads=self.group,
            parts=self.parts,
            updates=self.updates,
            starts=ints_at(x.starts),
            sensors=ints_at(x.sensor),
            self_loops=int(x.self_loops),
            edges_ahead=0 if self.cached else _EDGES_AHEAD,
            score=x.score,
            scale=x.scale,
            slope=x.slope,
            softmax=int(x.softmax),
            threshold=x.threshold,
            gain=1 / (1 - x.rate),
            feature_count=count,
            **scratch,
            **rows,
        )
        launch(kernel, job)


def _tensors(x: Inputs) -> dict[str, Tensor]:
    """Those of the job's tensors that the inputs give. Rows are padded to whole vectors."""
    found = {
        "values": x.values,
        "kept": x.exists,
        "real_updates": as_numbers(x.update_mask),
        "real_sensors": as_numbers(x.sensor_mask),
    }
    if x.keys:
        found["update_keys"], found["sensor_keys"] = x.keys
    for name in ("q", "k", "v", "vector", "features"):
        rows = getattr(x, name)
        ready = rows is None or (x.score == TERMS and name in ("q", "k"))
        found[name] = rows if ready else in_vectors(rows)
    for name, columns in _COLUMNS.items():
        if (matrix := getattr(x, name)) is not None:
            missing = 0, -matrix.shape[3] % WIDTH, 0, -matrix.shape[2] % WIDTH
            matrix = F.pad(matrix, missing) if any(missing) else matrix
            found[name] = in_vectors(matrix)
            found[columns] = matrix.permute(0, 3, 1, 2).contiguous().transpose(1, 2)
    if x.one_matrix:
        found["to_values"], found["value_columns"] = found["to_keys"], found["key_columns"]
    if x.q is not None and x.k is None:
        found["k"] = found["v"]
    return {name: tensor for name, tensor in found.items() if tensor is not None}


@functools.cache
def _parts(runs: int, threads: int) -> int:
    def duration(parts: int) -> float:
        return math.ceil(runs * parts / threads) / parts * (1 + parts / 20)

    return min(range(1, _MOST_PARTS + 1), key=duration)


def _packed(rows: Tensor, group: int) -> Tensor:
    """`(batch, groups, nodes, heads of a group, dim)`: the cache then holds no other heads."""
    grouped = rows.unflatten(1, (-1, group)).transpose(2, 3)
    return new_floats(*grouped.shape).copy_(grouped)


def _unpacked(rows: Tensor) -> Tensor:
    if rows.ndim < 5:
        return rows
    batch, groups, nodes, heads, dim = rows.shape
    joined = new_features(batch, groups * heads, nodes, dim)
    joined.unflatten(1, (groups, heads)).copy_(rows.transpose(2, 3))
    return joined


def _fitted(gradient: Tensor, name: str, x: Inputs) -> Tensor:
    """The kernel's gradient, which has every part, sample, head and lane, as that of an input."""
    given = getattr(x, name)
    if gradient.shape[0] > x.batch:
        parts, gradient = gradient, gradient[: x.batch]
        for first in range(x.batch, parts.shape[0], x.batch):
            gradient += parts[first : first + x.batch]
    gradient = summed(_unpacked(gradient), given)
    if name in FEATURES:
        return narrowed(gradient, given.shape[3])
    if name in _COLUMNS:
        return gradient.mT[:, :, : given.shape[2], : given.shape[3]].contiguous()
    return gradient[..., : given.shape[-1]].contiguous()
