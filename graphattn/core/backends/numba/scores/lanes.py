"""Values in a loop over a strip, with torch's arithmetic. Each operation emits its instructions.

A value remembers how it was made, so that a gradient can be passed back through it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from llvmlite import ir

from graphattn.core.backends.numba.scores.elementary import filled
from graphattn.core.backends.numba.simd import BITS, INT, LANES, TRUTHS, WIDTH

LONG = ir.IntType(64)
LONGS = ir.VectorType(LONG, WIDTH)
UNBOUNDED = 2**63

Rule = Callable[..., Sequence[Any]]
"""From the gradient, the result and the operands, to each operand's gradient."""


class Uncompilable(Exception):
    """Its message completes "its score_mod …"."""


class Loop:
    """The function that is being written: what comes before the loop over keys, in it and after."""

    def __init__(self, function: Any) -> None:
        blocks = (function.append_basic_block(name) for name in ("before", "inside", "after"))
        self.before, self.inside, self.after = map(ir.IRBuilder, blocks)
        self.tape: list[tuple[Lanes, Sequence[Lanes], Rule]] = []
        self.faults: list[tuple[int, Lanes]] = []
        """Each error's number, and where it would occur."""

    def constant(self, number: Any) -> Lanes:
        if isinstance(number, Lanes):
            return number
        if isinstance(number, bool):
            return Lanes(self, filled(number, TRUTHS), torch.bool)
        if isinstance(number, int):
            return Lanes(self, filled(number, BITS), torch.int64, abs(number), weak=True)
        if isinstance(number, float):
            return Lanes(self, filled(number), torch.float32)
        raise Uncompilable("computes with what is no single number")


@dataclass(eq=False)
class Lanes:
    """One number for each query of a strip."""

    loop: Loop
    value: Any
    dtype: torch.dtype
    most: int = 1
    """A bound on an integer's size. It has 32 bits if that is enough, and otherwise 64."""
    weak: bool = False
    """Whether it is a Python integer, which takes the dtype of the other operand."""
    by_key: bool = False
    """Whether it changes within the loop. What does not is computed before."""
    by_lane: bool = False
    learns: bool = False

    def to(self, dtype: torch.dtype) -> Lanes:
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return compare("!=", self, 0)
        if dtype == torch.float32:
            convert = ir.IRBuilder.uitofp if self.dtype == torch.bool else ir.IRBuilder.sitofp
            return emitted(lambda b, x: convert(b, x, LANES), [self], dtype)
        if dtype.is_floating_point or dtype.is_complex:
            raise Uncompilable(f"computes in {dtype}")
        if self.dtype == torch.float32:
            whole = emitted(lambda b, x: b.fptosi(x, LONGS), [self], dtype, UNBOUNDED)
            return _wrapped(whole)
        if self.dtype == torch.bool:
            return emitted(lambda b, x: b.zext(x, BITS), [self], dtype)
        return _wrapped(replace(self, dtype=dtype, weak=False))

    def __add__(self, other: Any) -> Lanes:
        x, y = promoted(self, other)
        if x.dtype == torch.bool:
            return x | y
        return _arithmetic("add", x, y, x.most + y.most, lambda g, *_: (g, g))

    def __sub__(self, other: Any) -> Lanes:
        x, y = promoted(self, other)
        return _arithmetic("sub", x, y, x.most + y.most, lambda g, *_: (g, -g))

    def __mul__(self, other: Any) -> Lanes:
        x, y = promoted(self, other)
        return _arithmetic("mul", x, y, x.most * y.most, lambda g, _, x, y: (g * y, g * x))

    def __truediv__(self, other: Any) -> Lanes:
        return on_floats(ir.IRBuilder.fdiv, [self, other], lambda g, z, _, y: (g / y, -(g / y) * z))

    def __neg__(self) -> Lanes:
        return self * -1

    def __and__(self, other: Any) -> Lanes:
        return bitwise(ir.IRBuilder.and_, self, other)

    def __or__(self, other: Any) -> Lanes:
        return bitwise(ir.IRBuilder.or_, self, other)

    def __invert__(self) -> Lanes:
        return bitwise(ir.IRBuilder.xor, self, True if self.dtype == torch.bool else -1)

    def __lt__(self, other: Any) -> Lanes:
        return compare("<", self, other)

    def __gt__(self, other: Any) -> Lanes:
        return compare(">", self, other)


def emitted(
    emit: Callable[..., Any],
    operands: Sequence[Lanes],
    dtype: torch.dtype,
    most: int = 1,
    rule: Rule | None = None,
) -> Lanes:
    """The result of `emit(builder, *values)`. Without a `rule`, no gradient passes through it."""
    loop, by_key = operands[0].loop, any(x.by_key for x in operands)
    value = emit(loop.inside if by_key else loop.before, *(x.value for x in operands))
    by_lane = any(x.by_lane for x in operands)
    result = Lanes(loop, value, dtype, min(most, UNBOUNDED), by_key=by_key, by_lane=by_lane)
    if rule is not None and any(x.learns for x in operands):
        result.learns = True
        loop.tape.append((result, operands, rule))
    return result


def lifted(*operands: Any) -> list[Lanes]:
    """Numbers as constants. At least one of the operands is none."""
    for x in operands:
        if isinstance(x, Lanes):
            return [x.loop.constant(own) for own in operands]
    raise Uncompilable("computes with what is no single number")


def promoted(*operands: Any) -> list[Lanes]:
    """The operands in one dtype, by torch's rules."""
    lanes = lifted(*operands)
    dtype = functools.reduce(
        torch.promote_types, [x.dtype for x in lanes if not x.weak], torch.bool
    )
    if dtype == torch.bool and any(x.weak for x in lanes):
        dtype = torch.int64
    return [x.to(dtype) for x in lanes]


def on_floats(emit: Callable[..., Any], operands: Sequence[Any], rule: Rule | None) -> Lanes:
    floats = [x.to(torch.float32) for x in lifted(*operands)]
    return emitted(emit, floats, torch.float32, rule=rule)


def on_integers(emit: Callable[..., Any], x: Lanes, y: Lanes, most: int) -> Lanes:
    """`emit` in enough bits for the operands and for a result up to `most`."""
    if x.dtype == torch.float32:
        raise Uncompilable("gives floats to an operation on integers")
    result = emitted(lambda b, x, y: emit(b, *_alike(b, x, y, most)), [x, y], x.dtype, most)
    return result if x.dtype == torch.bool else _wrapped(result)


def bitwise(emit: Callable[..., Any], x: Any, y: Any) -> Lanes:
    x, y = promoted(x, y)
    return on_integers(emit, x, y, 1 if x.dtype == torch.bool else 2 * max(x.most, y.most))


def compare(sign: str, x: Any, y: Any) -> Lanes:
    x, y = lifted(x, y)
    if torch.float32 in (x.dtype, y.dtype):
        emit = ir.IRBuilder.fcmp_unordered if sign == "!=" else ir.IRBuilder.fcmp_ordered
        return emitted(lambda b, x, y: emit(b, sign, x, y), promoted(x, y), torch.bool)
    integers = [x.to(torch.int64), y.to(torch.int64)]
    return emitted(lambda b, x, y: b.icmp_signed(sign, *_alike(b, x, y)), integers, torch.bool)


def where(condition: Lanes, x: Any, y: Any) -> Lanes:
    x, y = promoted(*lifted(condition, x, y)[1:])
    return emitted(
        lambda b, condition, x, y: b.select(condition, *_alike(b, x, y)),
        [condition.to(torch.bool), x, y],
        x.dtype,
        max(x.most, y.most),
        lambda g, _, condition, *__: (None, where(condition, g, 0.0), where(condition, 0.0, g)),
    )


def everywhere(b: Any, scalar: Any) -> Any:
    one = b.insert_element(ir.Constant(ir.VectorType(scalar.type, WIDTH), None), scalar, INT(0))
    return b.shuffle_vector(one, one, ir.Constant(BITS, None))


def resized(b: Any, integers: Any, kind: Any) -> Any:
    wider = kind.element.width > integers.type.element.width
    return b.sext(integers, kind) if wider else b.trunc(integers, kind)


def gradients(result: Lanes, gradient: Lanes) -> dict[Lanes, Lanes]:
    """The gradient of every value that learns and that `result` was made from."""
    found = {result: gradient}
    for made, operands, rule in result.loop.tape[::-1]:
        if made in found:
            for x, part in zip(operands, rule(found[made], made, *operands), strict=True):
                if x.learns:
                    found[x] = found[x] + part if x in found else part
    return found


def _arithmetic(name: str, x: Lanes, y: Lanes, most: int, rule: Rule) -> Lanes:
    if x.dtype == torch.float32:
        return on_floats(getattr(ir.IRBuilder, f"f{name}"), [x, y], rule)
    return on_integers(getattr(ir.IRBuilder, name), x, y, most)


def _alike(b: Any, x: Any, y: Any, most: int = 0) -> tuple[Any, Any]:
    if LONGS in (x.type, y.type) or most >= 2**31:
        return resized(b, x, LONGS), resized(b, y, LONGS)
    return x, y


def _wrapped(x: Lanes) -> Lanes:
    """`x` after it has overflowed its dtype, in no more bits than it needs."""
    info = torch.iinfo(x.dtype)
    if info.bits == 64 or (x.most <= info.max and info.min < 0):
        fits = BITS if x.most < 2**31 else LONGS
        return emitted(lambda b, value: resized(b, value, fits), [x], x.dtype, x.most)
    own, most = ir.VectorType(ir.IntType(info.bits), WIDTH), max(info.max, -info.min)
    extend = ir.IRBuilder.sext if info.min < 0 else ir.IRBuilder.zext
    fits = BITS if most < 2**31 else LONGS
    return emitted(lambda b, value: extend(b, resized(b, value, own), fits), [x], x.dtype, most)
