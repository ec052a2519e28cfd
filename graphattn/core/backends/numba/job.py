"""What a kernel is told: a named tuple of 8-byte fields, passed as one C structure."""

import functools
import operator
import struct
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, NewType

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from torch import Tensor

from graphattn.core.backends.numba.simd import (
    FLOATS,
    LINE,
    MATRIX,
    WIDTH,
    Floats,
    Matrix,
    advance,
    instruction,
    step,
)

# Addresses outside a kernel, and pointers inside it.
if typing.TYPE_CHECKING:

    class FloatsAt(int):
        def __getitem__(self, index: int) -> float: ...

    class IntsAt(int):
        def __getitem__(self, index: int) -> int: ...

else:
    FloatsAt, IntsAt = NewType("FloatsAt", int), NewType("IntsAt", int)

INTS = types.CPointer(types.int64)
_FIELD_TYPES = {int: types.int64, float: types.float64, FloatsAt: FLOATS, IntsAt: INTS}


class Strided(NamedTuple):
    """A tensor `(batch, heads, nodes, …)`: where it starts, and its strides in floats."""

    start: FloatsAt
    batch: int
    head: int
    node: int
    group: int = 1
    """How many heads in a row read each of its own."""


class Scratch(NamedTuple):
    """A matrix that each task has to itself."""

    start: FloatsAt
    per_task: int
    rows: int
    stride: int


NOWHERE = Strided(FloatsAt(0), 0, 0, 0)


def strided(tensor: Tensor | None, heads: int | None = None) -> Strided:
    """`tensor`, which may have one sample for all, and fewer heads than `heads`."""
    if tensor is None:
        return NOWHERE
    size, stride = tensor.shape, tensor.stride()
    group = heads // size[1] if heads and size[1] > 1 else 1
    batch, head = stride[0] * (size[0] > 1), stride[1] * (size[1] > 1)
    return Strided(floats_at(tensor), batch, head, stride[2], group)


def floats_at(tensor: Tensor | None) -> FloatsAt:
    assert tensor is None or (tensor.dtype == torch.float32 and tensor.is_cpu)
    return FloatsAt(0 if tensor is None else tensor.data_ptr())


def ints_at(tensor: Tensor | None) -> IntsAt:
    assert tensor is None or (tensor.dtype == torch.int64 and tensor.is_contiguous())
    return IntsAt(0 if tensor is None else tensor.data_ptr())


def whole_vectors(length: int) -> int:
    return -(-length // WIDTH) * WIDTH


def in_vectors(tensor: Tensor) -> Tensor:
    """`tensor` with contiguous rows of whole vectors. Usually that takes no copy."""
    if not (missing := -tensor.shape[-1] % WIDTH):
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
    return F.pad(tensor, (0, missing)).contiguous()


def feature_rows(tensor: Tensor) -> Tensor:
    """`tensor` with contiguous rows of at least one vector. Usually that takes no copy."""
    if tensor.shape[-1] >= WIDTH and tensor.stride(-1) == 1:
        return tensor
    return F.pad(tensor, (0, max(WIDTH - tensor.shape[-1], 0))).contiguous()


def allocate(tasks: int, **shapes: tuple[int, int]) -> tuple[Tensor, dict[str, Any]]:
    """A `Scratch` for each `(rows, columns)`, and the memory, which must outlive the kernel.

    With 0 columns it is only a table of row pointers, for the kernel to fill.
    """
    layout, size = {}, 0
    for name, (rows, columns) in shapes.items():
        lines = -(-columns // LINE)
        stride = LINE * (lines | 1 if lines > 4 else lines)  # odd, so a column uses all cache sets
        layout[name] = size, rows, stride
        size += rows * stride + -(-2 * rows // LINE) * LINE
    memory = torch.empty(tasks, size, dtype=torch.float32, device="cpu")
    start = memory.data_ptr()
    return memory, {
        name: Scratch(FloatsAt(start + 4 * offset), size, rows, stride)
        for name, (offset, rows, stride) in layout.items()
    }


@instruction(MATRIX, FLOATS)
def _as_table(b: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, pointer.type.as_pointer())


@step
def matrix_of(scratch: Scratch, task: int) -> Matrix:
    """The task's own matrix. Its table of row pointers stands behind its rows."""
    start = advance(scratch.start, task * scratch.per_task)
    table = _as_table(advance(start, scratch.rows * scratch.stride))
    for row in range(scratch.rows):
        table[row] = advance(start, row * scratch.stride)
    return table


@instruction(INTS, FLOATS)
def _as_ints(b: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, ir.IntType(64).as_pointer())


@instruction(types.boolean, INTS)
def has_ints(b: Any, pointer: Any) -> Any:
    return b.icmp_unsigned("!=", pointer, pointer.type(None))


@instruction(INTS, INTS, types.int64)
def skip(b: Any, ints: Any, count: Any) -> Any:
    return b.gep(ints, [count])


@step
def ints_of(scratch: Scratch, task: int) -> Any:
    """The table of a matrix without columns, as room for one integer a row."""
    return _as_ints(advance(scratch.start, task * scratch.per_task))


@step
def plane(tensor: Strided, sample: int, head: int) -> Floats:
    own_head = head if tensor.group == 1 else head // tensor.group
    return advance(tensor.start, sample * tensor.batch + own_head * tensor.head)


def numba_type(kind: Any) -> Any:
    if kind in _FIELD_TYPES:
        return _FIELD_TYPES[kind]
    fields = [numba_type(field) for field in typing.get_type_hints(kind).values()]
    return types.BaseTuple.from_types(fields, kind)


def packed(job: tuple[Any, ...]) -> bytes:
    kind: Any = type(job)
    layout, fields_of = _packing(kind)
    return layout.pack(*fields_of(job))


@functools.cache
def places_in(kind: Any) -> dict[str, int]:
    """Where each number stands in a packed job, by its dotted name."""
    return {name: place for place, name in enumerate(_codes(kind))}


@functools.cache
def scratches_in(kind: Any) -> list[int]:
    """Where the address of each `Scratch` stands, which is just before its `per_task`."""
    return [place - 1 for name, place in places_in(kind).items() if name.endswith(".per_task")]


@functools.cache
def _packing(kind: Any) -> tuple[struct.Struct, Callable[[Any], Any]]:
    codes = _codes(kind)
    return struct.Struct("".join(codes.values())), operator.attrgetter(*codes)


def _codes(kind: Any, prefix: str = "") -> dict[str, str]:
    """The `struct` code of each number in a job, by its dotted name."""
    codes: dict[str, str] = {}
    for name, field in typing.get_type_hints(kind).items():
        if field in _FIELD_TYPES:
            codes[prefix + name] = "d" if field is float else "q"
        else:
            codes |= _codes(field, f"{prefix}{name}.")
    return codes
