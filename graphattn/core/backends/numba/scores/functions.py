"""The torch functions that a compiled score may use, by their names, with torch's signatures."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from graphattn.core.backends.numba.scores import elementary
from graphattn.core.backends.numba.scores.elementary import filled, intrinsic
from graphattn.core.backends.numba.scores.lanes import (
    UNBOUNDED,
    Lanes,
    Rule,
    Uncompilable,
    bitwise,
    compare,
    emitted,
    everywhere,
    lifted,
    on_floats,
    on_integers,
    promoted,
    where,
)
from graphattn.core.backends.numba.simd import BITS, INT, LANES

DIVISION_BY_ZERO = -1
"""The number of that fault. A read out of range has its tensor's, counted from 1."""


def _llvm(name: str, rule: Rule | None = None) -> Callable[..., Lanes]:
    return lambda *xs: on_floats(lambda b, *values: intrinsic(b, name, *values), xs, rule)


def _own(emit: Callable[..., Any], rule: Rule) -> Callable[[Lanes], Lanes]:
    return lambda x: on_floats(emit, [x], rule)


exp = _own(elementary.exp, lambda g, y, x: [g * y])
log = _own(elementary.log, lambda g, y, x: [g / x])
tanh = _own(elementary.tanh, lambda g, y, x: [g - g * y * y])
sqrt = _llvm("sqrt", lambda g, y, x: [g / (y * 2)])
sin: Callable[..., Lanes] = _llvm("sin", lambda g, y, x: [g * cos(x)])
cos: Callable[..., Lanes] = _llvm("cos", lambda g, y, x: [-g * sin(x)])


def reciprocal(x: Lanes) -> Lanes:
    return x.loop.constant(1.0) / x


def _with_rule(y: Lanes, x: Lanes, rule: Rule) -> Lanes:
    """`y`, whose gradient goes straight to `x` by `rule`."""
    return on_floats(lambda b, x: y.value, [x], rule)


def sigmoid(x: Lanes) -> Lanes:
    return _with_rule(reciprocal(exp(-x) + 1), x, lambda g, y, x: [g * (y - y * y)])


def log1p(x: Lanes) -> Lanes:
    """The logarithm of the rounded sum, plus what the rounding lost."""
    rounded = x + 1.0
    lost = (x - (rounded - 1)) / rounded
    found = log(rounded) + where(compare("==", lost, lost), lost, 0.0)
    return _with_rule(found, x, lambda g, y, x: [g / (x + 1)])


def softplus(x: Lanes, beta: Any = 1.0, threshold: Any = 20.0) -> Lanes:
    linear = x * beta > threshold
    return where(linear, x, log1p(exp(where(linear, 0.0, x * beta))) / beta)


def sign(x: Lanes) -> Lanes:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def absolute(x: Lanes) -> Lanes:
    if x.dtype == torch.float32:
        return _llvm("fabs", lambda g, y, x: [g * sign(x)])(x)
    return where(x < 0, -x, x)


def _rounding(name: str) -> Callable[[Lanes], Lanes]:
    return lambda x: _llvm(name)(x) if x.dtype == torch.float32 else x


def _extreme(beats: str, x: Lanes, other: Lanes) -> Lanes:
    """A tie shares the gradient, and a NaN wins."""
    if other.weak:
        raise Uncompilable("reduces over an axis")
    x, y = promoted(x, other)
    found = where(compare(beats, x, y) | compare("!=", x, x), x, y)
    return where(compare("==", x, y), x * 0.5 + y * 0.5, found) if found.learns else found


def clamp(x: Lanes, min: Lanes | None = None, max: Lanes | None = None) -> Lanes:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def power(x: Any, exponent: Any) -> Lanes:
    if not isinstance(exponent, Lanes):
        x = x.to(torch.float32) if isinstance(exponent, float) else x
        product: Lanes = math.prod([x] * abs(int(exponent)), start=_like(1, x))
        return reciprocal(product) if exponent < 0 else product
    x, exponent = promoted(x, exponent)
    if x.dtype != torch.float32:
        raise Uncompilable("raises an integer to an integer that varies")

    def rule(g: Lanes, z: Lanes, x: Lanes, y: Lanes) -> list[Lanes]:
        by_base = where(compare("==", y, 0), 0.0, y * _llvm("pow")(x, y - 1))
        return [g * by_base, g * where(compare("==", x, 0), 0.0, z * log(x))]

    return _llvm("pow", rule)(x, exponent)


def divide(dividend: Any, other: Any, rounding_mode: str | None = None) -> Lanes:
    x, y = promoted(dividend, other)
    if rounding_mode is None:
        return x / y
    if x.dtype == torch.float32:
        return _llvm("rint")((x - _left_over(rounding_mode, x, y)) / y)
    by_zero = compare("==", y, 0)
    x.loop.faults.append((DIVISION_BY_ZERO, by_zero))
    by_minus_one = compare("==", y, -1)  # the processor traps on that too, for the lowest number

    def emit(b: Any, above: Any, below: Any) -> Any:
        if x.by_lane or y.by_lane:
            return b.sdiv(above, below)
        return everywhere(b, b.sdiv(*(b.extract_element(own, INT(0)) for own in (above, below))))

    quotient = on_integers(emit, x, where(by_zero | by_minus_one, 1, y), x.most)
    quotient = where(by_minus_one, -x, quotient)
    if rounding_mode == "trunc":
        return quotient
    return where(_signs_differ(x - quotient * y, y), quotient - 1, quotient)


def _left_over(rounding_mode: str, x: Any, other: Any) -> Lanes:
    x, y = promoted(x, other)
    if x.dtype != torch.float32:
        rest = x - divide(x, y, rounding_mode) * y
        return on_integers(lambda b, rest, y: rest, rest, y, y.most)
    rest = on_floats(ir.IRBuilder.frem, [x, y], lambda g, z, x, y: [g, g * ((z - x) / y)])
    return rest if rounding_mode == "trunc" else where(_signs_differ(rest, y), rest + y, rest)


def _signs_differ(rest: Lanes, divisor: Lanes) -> Lanes:
    return where(divisor < 0, rest > 0, rest < 0)


def _shift(emit: Callable[..., Any], x: Any, other: Any) -> Lanes:
    x, y = promoted(x, other)
    return on_integers(emit, x, clamp(y, _like(0, y), _like(63, y)), UNBOUNDED)


def _logical(emit: Callable[..., Any], x: Lanes, other: Lanes) -> Lanes:
    return bitwise(emit, x.to(torch.bool), other.to(torch.bool))


def cast(x: Lanes, *targets: Any, **named: Any) -> Lanes:
    """To the dtype or the tensor among the arguments, if there is one."""
    for target in (*targets, *named.values()):
        dtype = target.dtype if isinstance(target, Lanes) else target
        if dtype == torch.bfloat16:
            return on_floats(_as_bfloat16, [x], lambda g, y, x: [g])
        if isinstance(dtype, torch.dtype):
            return x.to(dtype)
    return x


def _as_bfloat16(b: Any, x: Any) -> Any:
    """Rounded to the nearest, with ties to even."""
    bits = b.bitcast(x, BITS)
    odd = b.and_(b.lshr(bits, filled(16, BITS)), filled(1, BITS))
    rounded = b.and_(b.add(b.add(bits, odd), filled(2**15 - 1, BITS)), filled(-(2**16), BITS))
    return b.bitcast(rounded, LANES)


def _like(number: Any, x: Lanes, size: Any = (), *, dtype: Any = None, device: Any = None) -> Lanes:
    if size:
        raise Uncompilable("makes a tensor with axes")
    made = lifted(x, number)[1].to(dtype or x.dtype)
    return replace(made, weak=False) if made.weak else made


def _binary(function: Callable[[Lanes, Lanes], Lanes]) -> Callable[[Any, Any], Lanes]:
    return lambda x, other: function(*lifted(x, other))


_FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    "add": _binary(operator.add),
    "sub subtract": _binary(operator.sub),
    "mul multiply": _binary(operator.mul),
    "truediv true_divide div divide": divide,
    "floordiv floor_divide": partial(divide, rounding_mode="floor"),
    "mod remainder": partial(_left_over, "floor"),
    "fmod": partial(_left_over, "trunc"),
    "neg negative": operator.neg,
    "abs absolute": absolute,
    "sign": sign,
    "reciprocal": reciprocal,
    "pow": power,
    "square": lambda x: x * x,
    "sqrt": sqrt,
    "rsqrt": lambda x: reciprocal(sqrt(x)),
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "log": log,
    "log2": _llvm("log2", lambda g, y, x: [g / (x * math.log(2))]),
    "log1p": log1p,
    "sin": sin,
    "cos": cos,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "relu": lambda x, inplace=False: where(compare("<=", x, 0), 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "trunc": _rounding("trunc"),
    "round": _rounding("rint"),
    "eq": partial(compare, "=="),
    "ne": partial(compare, "!="),
    "lt": partial(compare, "<"),
    "le": partial(compare, "<="),
    "gt": partial(compare, ">"),
    "ge": partial(compare, ">="),
    "and bitwise_and": partial(bitwise, ir.IRBuilder.and_),
    "or bitwise_or": partial(bitwise, ir.IRBuilder.or_),
    "xor bitwise_xor": partial(bitwise, ir.IRBuilder.xor),
    "invert bitwise_not": operator.invert,
    "lshift": partial(_shift, ir.IRBuilder.shl),
    "rshift": partial(_shift, ir.IRBuilder.ashr),
    "logical_and": partial(_logical, ir.IRBuilder.and_),
    "logical_or": partial(_logical, ir.IRBuilder.or_),
    "logical_xor": partial(_logical, ir.IRBuilder.xor),
    "logical_not": lambda x: ~x.to(torch.bool),
    "where": where,
    "where_self": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, lifted(x, value)[1].to(x.dtype), x),
    "maximum max": partial(_extreme, ">"),
    "minimum min": partial(_extreme, "<"),
    "clamp clip": clamp,
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, max=max),
    "to type type_as pos clone contiguous": cast,
    "float": lambda x: x.to(torch.float32),
    "long": lambda x: x.to(torch.int64),
    "int": lambda x: x.to(torch.int32),
    "bool": lambda x: x.to(torch.bool),
    "bfloat16": lambda x: cast(x, torch.bfloat16),
    "detach": lambda x: emitted(lambda b, value: value, [x], x.dtype, x.most),
    "zeros_like new_zeros": partial(_like, 0),
    "ones_like new_ones": partial(_like, 1),
    "full_like": lambda x, fill_value, **named: _like(fill_value, x, **named),
    "new_full": lambda x, size, fill_value, **named: _like(fill_value, x, size, **named),
    "result": lambda x, device: x.to(torch.float32),
}
FUNCTIONS = {name: function for names, function in _FUNCTIONS.items() for name in names.split()}
