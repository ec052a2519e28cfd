"""Which blocks of pairs a `mask_mod` keeps or removes whole, without evaluating it on them.

What depends on the query alone, or on the key alone, is evaluated. Steps that join the two are
bounded over each block by interval arithmetic. Windows, documents and prefixes then leave only
the blocks on their borders in doubt, so they are made in nearly linear time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.scores.traced import Traced, on_grid, steps_of

_EXACT = 2**52
"""Up to here float64 holds every integer."""
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Interval(NamedTuple):
    """Bounds on each block, in float64. Truth values are 0 and 1."""

    low: Tensor
    high: Tensor


def _hull(*values: Tensor) -> Interval:
    return Interval(
        functools.reduce(torch.minimum, values), functools.reduce(torch.maximum, values)
    )


def _absolute(x: Interval) -> Interval:
    return Interval(torch.maximum(x.low, -x.high).clamp(min=0), torch.maximum(-x.low, x.high))


def _product(x: Interval, y: Interval) -> Interval:
    x, y = (_absolute(x),) * 2 if x is y else (x, y)
    return _hull(*(own * other for own in x for other in y))


def _less(x: Interval, y: Interval) -> Interval:
    return Interval((x.high < y.low).double(), (x.low < y.high).double())


def _not(x: Interval) -> Interval:
    return Interval(1 - x.high, 1 - x.low)


def _or(x: Interval, y: Interval) -> Interval:
    return Interval(*map(torch.maximum, x, y))


_Rules = dict[str, Callable[..., Interval]]
_ON_INTEGERS: _Rules = {
    "add": lambda x, y: Interval(x.low + y.low, x.high + y.high),
    "sub": lambda x, y: Interval(x.low - y.high, x.high - y.low),
    "mul": _product,
    "abs": _absolute,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: _not(_less(y, x)),
    "ge": lambda x, y: _not(_less(x, y)),
    "ne": lambda x, y: _or(_less(x, y), _less(y, x)),
    "eq": lambda x, y: _not(_or(_less(x, y), _less(y, x))),
}
_ON_TRUTHS: _Rules = {"and": lambda x, y: Interval(*map(torch.minimum, x, y)), "or": _or}
_ON_TRUTHS |= {f"logical_{name}": rule for name, rule in _ON_TRUTHS.items()}
_ON_TRUTHS |= {"invert": _not, "logical_not": _not}


def over_blocks(mask_mod: Traced, axes: list[Tensor], sizes: tuple[int, int]) -> Interval:
    """Bounds that broadcast to `(batch, heads, rows, columns)`, for blocks of `sizes`."""
    examples = mask_mod.values(*(axis[0] for axis in axes))
    known = _one_sided(mask_mod, examples, axes, 2, sizes[0])
    known |= _one_sided(mask_mod, examples, axes, 3, sizes[1])
    anything = Interval(*torch.tensor([0.0, 1.0], dtype=torch.float64, device=axes[0].device))
    for number, (op, operands, _, note) in enumerate(steps_of(mask_mod.text)):
        example = examples[number]
        if type(example) is int and abs(example) <= _EXACT:
            known[number] = _hull(anything.high * example)
        if number in known or not _is_whole(example):
            continue
        given = [examples[operand] for operand in operands]
        if op == "pow" and type(given[1]) is int and given[1] == 2:
            op, operands = "mul", operands[:1] * 2
        truths = all(isinstance(x, Tensor) and x.dtype == torch.bool for x in given)
        rules, bounded = _ON_TRUTHS if truths else _ON_INTEGERS, set(operands) <= set(known)
        if op in ("to", "result") and operands[0] in known and given[0].dtype == example.dtype:
            known[number] = known[operands[0]]
        elif op in rules and bounded and not note and _is_plain(given):
            found = rules[op](*(known[operand] for operand in operands))
            known |= {number: found} if _fits(found, example.dtype) else {}
        elif example.dtype == torch.bool:
            known[number] = anything
    return known.get(len(examples) - 1, anything)


def _one_sided(
    mask_mod: Traced, examples: list[Any], axes: list[Tensor], side: int, size: int
) -> dict[int, Interval]:
    """The steps that need only `b`, `h` and the argument `side`, bounded over runs of `size`."""

    def values(b: Tensor, h: Tensor, index: Tensor) -> dict[int, Tensor]:
        found = mask_mod.values(b, h, *((index, ...) if side == 2 else (..., index)))
        return {n: x for n, x in enumerate(found) if x is not ... and _is_whole(examples[n])}

    index = axes[side]
    padded = torch.arange(len(index) + -len(index) % size, device=index.device).clamp(max=index[-1])
    known: dict[int, Interval] = {}
    for number, x in on_grid(values, axes[0], axes[1], padded).items():
        x = x[:, :, :1, None] if x.stride(2) == 0 else x.unflatten(2, (-1, size))
        found = Interval(*(own.unsqueeze(5 - side) for own in x.double().aminmax(dim=3)))
        known |= {number: found} if _fits(found, torch.int64) else {}
    return known


def _is_whole(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 0 and x.dtype in (torch.bool, *_INTEGERS)


def _is_plain(operands: list[Any]) -> bool:
    """False where torch would wrap a number to a narrow dtype."""
    return all(x.dtype in (torch.bool, torch.int32, torch.int64) for x in operands if _is_whole(x))


def _fits(x: Interval, dtype: torch.dtype) -> bool:
    most = min(torch.iinfo(dtype).max, _EXACT) if dtype in _INTEGERS else 1
    return bool(torch.maximum(-x.low, x.high).max() <= most)
