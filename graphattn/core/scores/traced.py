"""What a user's function did, with the tensors and numbers that it read at that moment."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.core.tensors.private import constant, vmap
from graphattn.core.tensors.tracing import is_eager
from graphattn.errors import InputError

SMALL = 2**26
"""Whole numbers up to here are noted as `int`, whose sums fit in 32 bits, and others as `long`."""


class Step(NamedTuple):
    op: str
    """`argument`, `tensor`, `number`, `constant`, `tuple`, `list`, or the name of a function."""
    operands: tuple[int, ...]
    """The numbers of earlier steps."""
    slot: int
    """Its place among the arguments, or in `Traced`'s tensors, numbers or objects."""
    note: Any
    """A number's type, a constant, a call's keywords, or a tensor's dtype, its number of axes and
    whether it holds one number.
    """


class Traced(NamedTuple):
    """Calling it does the same again, whatever has since become of what the function captured."""

    text: str
    """The steps. It says nothing of shapes or values, so code compiled from it serves them all."""
    tensors: tuple[Tensor, ...]
    numbers: tuple[float, ...]
    objects: tuple[Any, ...]
    """The functions and the other constants."""

    def __call__(self, *arguments: Any) -> Any:
        return self.values(*arguments)[-1]

    def values(self, *arguments: Any) -> list[Any]:
        """The result of each step; `...` for those that need an argument that is `...`."""
        sources = {
            "argument": arguments,
            "tensor": self.tensors,
            "number": self.numbers,
            "constant": self.objects,
        }
        values: list[Any] = []
        lacking = {number for number, x in enumerate(arguments) if x is ...}
        for step in steps_of(self.text):
            operands = [values[number] for number in step.operands]
            if step.op in sources:
                values.append(sources[step.op][step.slot])
            elif any(number in lacking for number in step.operands):
                lacking.add(len(values))
                values.append(...)
            elif step.op in ("tuple", "list"):
                values.append(tuple(operands) if step.op == "tuple" else operands)
            else:
                unnamed, named = by_keyword(step, operands)
                values.append(self.objects[step.slot](*unnamed, **named))
        return values

    def reads(self, argument: int) -> bool:
        """The first steps are the arguments."""
        return any(argument in step.operands for step in steps_of(self.text))


@constant
def steps_of(text: str) -> tuple[Step, ...]:
    """The last one is the result."""
    return _parsed(text)


@functools.lru_cache(256)
def _parsed(text: str) -> tuple[Step, ...]:
    return tuple(Step(*step) for step in ast.literal_eval(text))


def by_keyword(step: Step, operands: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call's positional arguments, and its named ones."""
    unnamed = len(operands) - len(step.note)
    return operands[:unnamed], dict(zip(step.note, operands[unnamed:], strict=True))


def on_grid(function: Callable[..., Any], *axes: Tensor) -> Any:
    """`function` of one entry of each axis, for all their combinations.

    Its result is a tensor without axes, or a dict of those.
    """
    long = [number for number, axis in enumerate(axes) if len(axis) > 1]
    for number in reversed(long):
        in_dims = tuple([0 if other == number else None for other in range(len(axes))])
        function = vmap(function, in_dims)
    found = function(*(axis if len(axis) > 1 else axis[0] for axis in axes))
    places = tuple([slice(None) if len(axis) > 1 else None for axis in axes])
    return {n: x[places] for n, x in found.items()} if isinstance(found, dict) else found[places]


def on_pairs(score_mod: Traced, scores: Tensor, live: Tensor, *indices: Tensor) -> Tensor:
    """`scores`, modified where `live`. All broadcast; `indices` are `b, h, q_idx, kv_idx`.

    Some live pair stands in for each dead one, on which the function may fail or give NaN.
    """
    live, *arguments = torch.broadcast_tensors(live, scores, *indices)
    shape, live = live.shape, live.flatten()
    if not live.numel() or (is_eager(live) and not live.is_meta and not live.any()):
        return scores.expand(shape)
    stand_in = live.to(torch.uint8).argmax(0, keepdim=True)
    safe = [
        torch.where(live, x.flatten(), x.flatten()[stand_in])
        if score_mod.reads(number)
        else x.new_zeros(()).expand(len(live))
        for number, x in enumerate(arguments)
    ]
    with naming_faults("score_mod"):
        modified: Tensor = vmap(score_mod.__call__)(*safe)
    return torch.where(live.view(shape), modified.to(scores.dtype).view(shape), scores)


@contextlib.contextmanager
def naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise InputError(f"{name} reads a tensor out of range: {error}") from None
    except RuntimeError as error:
        if str(error) != "ZeroDivisionError":
            raise
        raise InputError(f"{name} divides an integer by zero") from None
