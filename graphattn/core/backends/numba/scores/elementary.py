"""Elementary functions on vectors of floats, to about an ulp. `b` is an `ir.IRBuilder`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import Polynomial

from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.simd import BITS, LANES, WIDTH, emit_exp, emit_fma

_POWERS = (-87.0, 88.3)
"""Outside these, `exp` is 0 or infinite."""
_FLAT = 9.0
"""From here on, `tanh` is 1."""


def filled(value: float, kind: Any = LANES) -> Any:
    return ir.Constant(kind, [kind.element(value)] * WIDTH)


def intrinsic(b: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(LANES, [LANES] * len(operands))
    function = cgutils.get_or_insert_function(b.module, signature, f"llvm.{name}.v{WIDTH}f32")
    return b.call(function, operands)


def exp(b: Any, x: Any) -> Any:
    low, high = _POWERS
    power = _unless(b, x, "<", low, 0.0, emit_exp(b, x, low))
    return _unless(b, x, ">", high, math.inf, power)


def log(b: Any, x: Any) -> Any:
    """With `x = 2ⁿ(1 + f)` and `s = f/(2 + f)`, `log(1 + f) = 2 atanh s = f − s(f − 2s²/3 − …)`."""
    denormal = b.fcmp_ordered("<", x, filled(2.0**-126))
    bits = b.bitcast(b.select(denormal, b.fmul(x, filled(2.0**24)), x), BITS)
    root = int(np.float32(math.sqrt(0.5)).view(np.int32))
    n = b.ashr(b.sub(bits, filled(root, BITS)), filled(23, BITS))
    f = b.fsub(b.bitcast(b.sub(bits, b.shl(n, filled(23, BITS))), LANES), filled(1))
    n = b.fsub(b.sitofp(n, LANES), b.select(denormal, filled(24), filled(0)))
    s = b.fdiv(f, b.fadd(f, filled(2)))
    rest = _polynomial(b, b.fmul(s, s), [0, 2 / 3, 2 / 5, 2 / 7, 2 / 9])
    log_2 = float(np.float32(math.log(2)))
    small = emit_fma(b, s, b.fsub(rest, f), b.fmul(n, filled(math.log(2) - log_2)))
    found = emit_fma(b, n, filled(log_2), b.fadd(f, small))
    found = b.select(b.fcmp_ordered("<", x, filled(math.inf)), found, x)
    return _unless(b, x, "<", 0, math.nan, _unless(b, x, "==", 0, -math.inf, found))


def tanh(b: Any, x: Any) -> Any:
    x = _clamped(b, x, _FLAT)
    above, below = (_polynomial(b, b.fmul(x, x), terms) for terms in _lambert())
    return _clamped(b, b.fdiv(b.fmul(x, above), below), 1)


def _lambert() -> tuple[Sequence[float], Sequence[float]]:
    """Lambert's fraction `tanh x / x = 1/(1 + x²/(3 + x²/(5 + …)))` as two polynomials in `x²`."""
    above, below = Polynomial([0]), Polynomial([1])
    for odd in range(27, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return list(above.coef / below.coef[0]), list(below.coef / below.coef[0])


def _polynomial(b: Any, x: Any, terms: Sequence[float]) -> Any:
    value = filled(float(terms[-1]))
    for term in reversed(terms[:-1]):
        value = emit_fma(b, value, x, filled(float(term)))
    return value


def _clamped(b: Any, x: Any, limit: float) -> Any:
    x = _unless(b, x, ">", limit, limit, x)
    return _unless(b, x, "<", -limit, -limit, x)


def _unless(b: Any, x: Any, sign: str, limit: float, special: float, usual: Any) -> Any:
    """`special` where `x sign limit`, and otherwise `usual`."""
    return b.select(b.fcmp_ordered(sign, x, filled(limit)), filled(special), usual)
