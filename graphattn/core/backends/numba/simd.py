"""A vector of floats for Numba, with arithmetic operators, on LLVM's own vector type.

Numba does not vectorise short loops well; LLVM lowers these vectors to the host's instructions.
"""

import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from graphattn.core.backends.numba.private import cgutils, declare, inner_function
from graphattn.errors import check_choice

Function = TypeVar("Function")
Vector = Any
"""`WIDTH` floats, or as many truth values."""
Floats = Any
"""A pointer to floats."""
Matrix = Any
"""A table of pointers to rows of floats."""


def _host_width() -> int:
    if forced := os.environ.get("GRAPHATTN_VECTOR_WIDTH"):
        check_choice("GRAPHATTN_VECTOR_WIDTH", forced, ("4", "8", "16"))
        return int(forced)
    features = numba.config.CPU_FEATURES
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on some ARM systems
            features = ""
    names = features.split(",")
    return 16 if "+avx512f" in names else 8 if "+avx" in names else 4


WIDTH = _host_width()
LINE = 16
"""The floats in a cache line."""
_SPANS = [2**power for power in range(WIDTH.bit_length() - 1)]

FLOAT, INT = ir.FloatType(), ir.IntType(32)
LANES, TRUTHS, BITS = (ir.VectorType(lane, WIDTH) for lane in (FLOAT, ir.IntType(1), INT))


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR, MASK = _VectorType("vector"), _VectorType("mask")
FLOATS = types.CPointer(types.float32)
MATRIX = types.CPointer(FLOATS)
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, LANES if kind == VECTOR else TRUTHS)
)


def step(function: Function) -> Function:
    """Compile a step of a kernel. Steps allocate nothing and are called only by compiled code."""
    return inner_function(function)  # type: ignore[arg-type, no-any-return]


def inlined(function: Function) -> Function:
    """A step that is pasted into its callers. Every level of calls compiles all below it again."""
    return numba.njit(function, inline="always")  # type: ignore[no-any-return]


# Emitters of LLVM instructions. `b` is an `ir.IRBuilder`.


def emit_splat(b: Any, value: Any) -> Any:
    one = b.insert_element(ir.Constant(LANES, ir.Undefined), value, INT(0))
    return emit_shuffle(b, one, one, [0] * WIDTH)


def emit_shuffle(b: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return b.shuffle_vector(first, second, ir.Constant(BITS, list(lanes)))


def emit_load(b: Any, pointer: Any, index: Any) -> Any:
    return b.load(b.bitcast(b.gep(pointer, [index]), LANES.as_pointer()), align=4)


def emit_loads(b: Any, pointers: Sequence[Any], count: Any) -> list[Any]:
    """A vector from each pointer. Floats after the first `count` are not read, and give zeros."""
    slots = emit_zeroed_sums(b, len(pointers))
    with b.if_else(b.icmp_signed(">=", count, count.type(WIDTH))) as (whole, partial):
        with whole:
            for slot, pointer in zip(slots, pointers, strict=True):
                b.store(emit_load(b, pointer, count.type(0)), slot)
        with partial:
            real = _lanes_below(b, count)
            for slot, pointer in zip(slots, pointers, strict=True):
                operands = b.bitcast(pointer, LANES.as_pointer()), INT(4), real, _constant(0)
                b.store(_call(b, f"llvm.masked.load.v{WIDTH}f32.p0", operands), slot)
    return [b.load(slot) for slot in slots]


def emit_store(b: Any, pointer: Any, index: Any, value: Any) -> None:
    b.store(value, b.bitcast(b.gep(pointer, [index]), LANES.as_pointer()), align=4)


def emit_fma(b: Any, *operands: Any) -> Any:
    return _call(b, f"llvm.fmuladd.v{WIDTH}f32", operands)


def emit_zeroed_sums(b: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(b, _constant(0)) for _ in range(count)]


def emit_without_first(b: Any, lanes: Any, value: Any) -> Any:
    """`value` with zeros in its first `lanes` lanes."""
    return b.select(_lanes_below(b, lanes), _constant(0), value)


def _lanes_below(b: Any, count: Any) -> Any:
    numbers = ir.Constant(LANES, list(map(float, range(WIDTH))))
    return b.fcmp_ordered("<", numbers, emit_splat(b, b.sitofp(count, FLOAT)))


def emit_transpose(b: Any, square: Sequence[Any]) -> list[Any]:
    lines = list(square)
    for span in _SPANS:
        for i in (i for i in range(WIDTH) if not i & span):
            lines[i], lines[i + span] = _exchange(b, lines[i], lines[i + span], span)
    return lines


def emit_totals(b: Any, square: Sequence[Any]) -> Any:
    """In each lane `i`, the sum of the lanes of `square[i]`."""
    for span in _SPANS:
        pairs = zip(square[::2], square[1::2], strict=True)
        square = [b.fadd(*_exchange(b, first, second, span)) for first, second in pairs]
    return square[0]


def _exchange(b: Any, first: Any, second: Any, span: int) -> tuple[Any, Any]:
    """Swap every other run of `span` lanes: a transpose of 2×2 blocks."""
    low = [WIDTH + lane - span if lane & span else lane for lane in range(WIDTH)]
    high = [WIDTH + lane if lane & span else lane + span for lane in range(WIDTH)]
    return emit_shuffle(b, first, second, low), emit_shuffle(b, first, second, high)


def _call(b: Any, name: str, operands: Sequence[Any]) -> Any:
    signature = ir.FunctionType(LANES, [operand.type for operand in operands])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), operands)


def _larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", y, x), y, x)


def _across(b: Any, combine: Callable[..., Any], x: Any) -> Any:
    for span in _SPANS:
        x = combine(b, x, emit_shuffle(b, x, x, [lane ^ span for lane in range(WIDTH)]))
    return b.extract_element(x, INT(0))


def _constant(value: float) -> Any:
    return ir.Constant(LANES, [FLOAT(value)] * WIDTH)


LOWEST_POWER = -69.0
"""`exp` stops here, at 1e-30, so that no later product is a slow denormal number."""


_SERIES = (1.0, 0.999999707, 0.499991493, 0.166676364, 0.041897964, 0.008290312)
"""The polynomial nearest to `eʳ` for `|r| ≤ ln 2 / 2`; its relative error is under 1e-7."""


def emit_exp(b: Any, x: Any, lowest: float = LOWEST_POWER) -> Any:
    """`eˣ = 2ⁿ·eʳ`. The polynomial is summed in pairs of terms, which need not wait for another."""
    x = _larger(b, x, _constant(lowest))
    rounder = _constant(1.5 * 2**23 + 127)  # leaves n + 127, the exponent's bits, in the mantissa
    shifted = emit_fma(b, x, _constant(1 / math.log(2)), rounder)
    r = emit_fma(b, b.fsub(shifted, rounder), _constant(-math.log(2)), x)
    low, middle, high = (
        emit_fma(b, r, *map(_constant, _SERIES[i : i + 2][::-1])) for i in (0, 2, 4)
    )
    square = b.fmul(r, r)
    series = emit_fma(b, emit_fma(b, high, square, middle), square, low)
    two_to_n = b.shl(b.bitcast(shifted, BITS), ir.Constant(BITS, [23] * WIDTH))
    return b.fmul(series, b.bitcast(two_to_n, LANES))


def _lanewise(result: Any, emit: Callable[..., Any], function: Any = None, arity: int = 2) -> Any:
    """Teach Numba `function` on vectors. A number among its arguments fills a whole vector."""
    new = function is None
    if new:

        def function(*args: Any) -> Any:
            raise NotImplementedError("vector functions exist only in compiled code")

    def result_of(*args: Any) -> Any:
        return result if new or any(isinstance(arg, _VectorType) for arg in args) else None

    typers = {
        1: lambda x: result_of(x),
        2: lambda x, y: result_of(x, y),
        3: lambda x, y, z: result_of(x, y, z),
    }
    type_callable(function)(lambda context: typers[arity])

    def lower(context: Any, b: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg
            if isinstance(kind, _VectorType)
            else emit_splat(b, context.cast(b, arg, kind, types.float32))
            for kind, arg in zip(signature.args, args, strict=True)
        ]
        return emit(b, *vectors)

    if new:
        lower_builtin(function, types.VarArg(types.Any))(lower)
    else:
        lower_builtin(function, _VectorType, *[types.Any] * (arity - 1))(lower)
        lower_builtin(function, types.Number, _VectorType)(lower)
    return function


for _result, _name, _emit in (
    (VECTOR, "add", ir.IRBuilder.fadd),
    (VECTOR, "sub", ir.IRBuilder.fsub),
    (VECTOR, "mul", ir.IRBuilder.fmul),
    (VECTOR, "truediv", ir.IRBuilder.fdiv),
    (MASK, "and_", ir.IRBuilder.and_),
    (MASK, "or_", ir.IRBuilder.or_),
):
    _lanewise(_result, _emit, getattr(operator, _name))
    _lanewise(_result, _emit, getattr(operator, "i" + _name.rstrip("_")))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _lanewise(MASK, lambda b, x, y, s=_sign: b.fcmp_ordered(s, x, y), getattr(operator, _name))
_lanewise(VECTOR, ir.IRBuilder.fneg, operator.neg, 1)
_lanewise(VECTOR, lambda b, x: _call(b, f"llvm.fabs.v{WIDTH}f32", [x]), abs, 1)

splat = _lanewise(VECTOR, lambda b, x: x, arity=1)
fma = _lanewise(VECTOR, emit_fma, arity=3)
where = _lanewise(VECTOR, ir.IRBuilder.select, arity=3)
# These two keep a NaN in their first argument and ignore one in their second.
maximum = _lanewise(VECTOR, _larger)
minimum = _lanewise(VECTOR, lambda b, x, y: b.select(b.fcmp_ordered("<", y, x), y, x))
exp = _lanewise(VECTOR, emit_exp, arity=1)
"""For `x ≤ 0`; never less than `exp(LOWEST_POWER)`."""
total = _lanewise(types.float32, lambda b, x: _across(b, ir.IRBuilder.fadd, x), arity=1)
largest = _lanewise(types.float32, lambda b, x: _across(b, _larger, x), arity=1)
any_lane = _lanewise(
    types.boolean,
    lambda b, x: cgutils.is_not_null(b, b.bitcast(x, ir.IntType(WIDTH))),
    arity=1,
)
counting_from = _lanewise(
    VECTOR, lambda b, x: b.fadd(x, ir.Constant(LANES, list(map(float, range(WIDTH))))), arity=1
)


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable in compiled code, with these Numba types."""

    def define(emit: Callable[..., Any]) -> Any:
        def function(*args: Any) -> Any:
            raise NotImplementedError(f"{emit.__name__} exists only in compiled code")

        def lower(context: Any, b: Any, signature: Any, args: Any) -> Any:
            kinds = zip(args, signature.args, arguments, strict=True)
            value = emit(b, *(context.cast(b, *arg) for arg in kinds))
            return context.get_dummy_value() if result == types.none else value

        declare(function, emit.__name__, result(*arguments))
        lower_builtin(function, types.VarArg(types.Any))(lower)
        return function

    return define


@instruction(VECTOR, FLOATS, types.int64)
def load(b: Any, pointer: Any, index: Any) -> Any:
    return emit_load(b, pointer, index)


@instruction(types.none, FLOATS, types.int64, VECTOR)
def store(b: Any, pointer: Any, index: Any, value: Any) -> None:
    emit_store(b, pointer, index, value)


@instruction(types.none, FLOATS, types.int64, VECTOR)
def add_to(b: Any, pointer: Any, index: Any, value: Any) -> None:
    emit_store(b, pointer, index, b.fadd(emit_load(b, pointer, index), value))


@instruction(MASK, VECTOR, VECTOR, types.int32)
def pair_survives(b: Any, keys: Any, others: Any, threshold: Any) -> Any:
    """Dropout's draw: where the wrapping product of two lanes' bits reaches `threshold`."""
    limit = b.bitcast(emit_splat(b, b.bitcast(threshold, FLOAT)), BITS)
    return b.icmp_signed(">=", b.mul(b.bitcast(keys, BITS), b.bitcast(others, BITS)), limit)


@instruction(MASK, types.int64)
def bit_set(b: Any, word: Any) -> Any:
    """In each lane, whether `word` has the bit of that number."""
    words = b.bitcast(emit_splat(b, b.bitcast(b.trunc(word, INT), FLOAT)), BITS)
    bits = ir.Constant(BITS, [1 << lane for lane in range(WIDTH)])
    return b.icmp_signed("==", b.and_(words, bits), bits)


@instruction(types.boolean, FLOATS)
def present(b: Any, pointer: Any) -> Any:
    return cgutils.is_not_null(b, pointer)


@instruction(FLOATS, FLOATS, types.int64)
def advance(b: Any, pointer: Any, floats: Any) -> Any:
    return b.gep(pointer, [floats])


def emit_prefetch(b: Any, pointer: Any, index: Any) -> None:
    address = b.bitcast(b.gep(pointer, [index]), cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [address.type, INT, INT, INT])
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
    b.call(function, [address, INT(0), INT(3), INT(1)])


prefetch = instruction(types.none, FLOATS, types.int64)(emit_prefetch)
