"""The tensors that a score captures: reading them within their bounds, and their gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from llvmlite import ir

from graphattn.core.backends.numba.scores.elementary import filled
from graphattn.core.backends.numba.scores.lanes import (
    LONG,
    LONGS,
    UNBOUNDED,
    Lanes,
    Loop,
    Uncompilable,
    compare,
    emitted,
    everywhere,
    resized,
    where,
)
from graphattn.core.backends.numba.simd import BITS, FLOAT, INT, LANES, WIDTH

MOST_ENTRIES = 2**31 - 1
"""Of a captured tensor, so that a place in it has 32 bits."""

_STORED = {
    torch.float32: FLOAT,
    torch.bool: ir.IntType(8),
    torch.uint8: ir.IntType(8),
    torch.int8: ir.IntType(8),
    torch.int16: ir.IntType(16),
    torch.int32: INT,
    torch.int64: LONG,
}


@dataclass
class Captured:
    """A contiguous tensor, of which the first axes may have been indexed."""

    number: int
    dtype: torch.dtype
    is_single: bool
    """Whether it holds one number."""
    address: Any
    gradient: Any
    """The address of this task's own sums, or None."""
    sizes: list[Lanes]
    """Of the axes that are left."""
    place: Lanes
    outside: Lanes
    """Where an index so far is out of range."""

    def indexed(self, index: Any) -> "Captured":
        whole = isinstance(index, Lanes) and index.dtype in (torch.int32, torch.int64)
        if not whole or not self.sizes:
            raise Uncompilable("indexes a tensor with other than one int32 or int64 for each axis")
        size, *sizes = self.sizes

        def from_start(b: Any, index: Any, size: Any) -> Any:
            negative = b.icmp_signed("<", index, filled(0, index.type))
            return b.select(negative, b.add(index, resized(b, size, index.type)), index)

        def is_outside(b: Any, index: Any, size: Any) -> Any:
            return b.icmp_unsigned(">=", index, resized(b, size, index.type))

        def next_place(b: Any, place: Any, index: Any, size: Any) -> Any:
            return b.add(b.mul(place, size), resized(b, index, BITS))

        index = emitted(from_start, [index, size], torch.int64)
        outside = self.outside | emitted(is_outside, [index, size], torch.bool)
        place = emitted(next_place, [self.place, index, size], torch.int64)
        return replace(self, sizes=sizes, place=place, outside=outside)

    def read(self) -> Lanes:
        if self.dtype not in _STORED:
            raise Uncompilable(f"reads a tensor of {self.dtype}")
        self.place.loop.faults.append((1 + self.number, self.outside))
        place, stored = where(self.outside, 0, self.place), _STORED[self.dtype]

        def load(b: Any, places: Any) -> Any:
            first = b.inttoptr(self.address, stored.as_pointer())
            if not place.by_lane:
                return everywhere(b, b.load(_entry(b, first, places, 0)))
            values = ir.Constant(ir.VectorType(stored, WIDTH), None)
            for lane in range(WIDTH):
                values = b.insert_element(values, b.load(_entry(b, first, places, lane)), INT(lane))
            return values

        if self.dtype == torch.float32:
            return replace(emitted(load, [place], self.dtype), learns=self.gradient is not None)
        extend = ir.IRBuilder.zext if self.dtype == torch.uint8 else ir.IRBuilder.sext
        kind, most = (BITS, 2**stored.width) if stored.width < 32 else (LONGS, UNBOUNDED)
        found = emitted(lambda b, x: extend(b, load(b, x), kind), [place], torch.int64, most)
        return compare("!=", found, 0) if self.dtype == torch.bool else found.to(self.dtype)

    def add_gradient(self, gradient: Lanes) -> None:
        """`gradient` is 0 for pairs that are no edges. One place's is summed in a register."""
        loop, place = gradient.loop, where(self.outside, 0, self.place)
        b, values = loop.inside, gradient.value
        if not place.by_key:
            b, values = loop.after, carried(loop, filled(0.0), ir.IRBuilder.fadd, values)
        first = b.inttoptr(self.gradient, FLOAT.as_pointer())
        if not place.by_lane:
            _add(b, _entry(b, first, place.value, 0), _total(b, values))
            return
        for lane in range(WIDTH):
            _add(b, _entry(b, first, place.value, lane), b.extract_element(values, INT(lane)))


def carried(loop: Loop, start: Any, combine: Callable[..., Any], value: Any) -> Any:
    """After the loop: `start`, combined with each turn's `value`."""
    slot = loop.before.alloca(start.type)
    loop.before.store(start, slot)
    loop.inside.store(combine(loop.inside, loop.inside.load(slot), value), slot)
    return loop.after.load(slot)


def _entry(b: Any, first: Any, places: Any, lane: int) -> Any:
    return b.gep(first, [b.zext(b.extract_element(places, INT(lane)), LONG)])


def _add(b: Any, entry: Any, value: Any) -> None:
    b.store(b.fadd(b.load(entry), value), entry)


def _total(b: Any, values: Any) -> Any:
    for power in range(WIDTH.bit_length() - 1):
        partners = ir.Constant(BITS, [lane ^ (1 << power) for lane in range(WIDTH)])
        values = b.fadd(values, b.shuffle_vector(values, ir.Constant(LANES, None), partners))
    return b.extract_element(values, INT(0))
