"""Writing a traced score as a function on one strip, in LLVM's language.

Its arguments are `ARGUMENTS`. Addresses, sizes and numbers are read from `parameters`, in the
order of the steps, so one function serves every tensor and number. The first takes any fault.
"""

import inspect
import math
from collections.abc import Collection
from typing import Any

import torch
from llvmlite import ir

from graphattn.core.backends.numba.private import cgutils
from graphattn.core.backends.numba.scores.elementary import filled
from graphattn.core.backends.numba.scores.functions import FUNCTIONS
from graphattn.core.backends.numba.scores.lanes import (
    LONG,
    LONGS,
    UNBOUNDED,
    Lanes,
    Loop,
    Uncompilable,
    compare,
    everywhere,
    gradients,
    where,
)
from graphattn.core.backends.numba.scores.reading import Captured, carried
from graphattn.core.backends.numba.simd import (
    BITS,
    FLOAT,
    INT,
    TRUTHS,
    WIDTH,
    emit_load,
    emit_store,
)
from graphattn.core.scores.traced import SMALL, Step, by_keyword, steps_of

ARGUMENTS = {
    "parameters": LONG.as_pointer(),
    "strip": FLOAT.as_pointer(),  # the scores, or their gradient; changed in place
    "plain": FLOAT.as_pointer(),  # the scores as they were, which the forward pass leaves here
    "count": LONG,  # of keys, at least 1
    "sample": LONG,
    "head": LONG,
    "queries": LONG.as_pointer(),  # each lane's; absent ones are negative
    "keys": LONG.as_pointer(),
    "task": LONG,
}


def written(text: str, bundled: bool, learning: Collection[int] | None) -> Any:
    """A module with the function `modify`, or with its derivative if `learning` is not None.

    Args:
        text: The steps.
        bundled: Whether each lane has keys of its own.
        learning: The numbers of the tensors whose gradients are wanted.
    """
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), list(ARGUMENTS.values()))
    _Writer(ir.Function(module, signature, "modify"), bundled, learning).write(steps_of(text))
    return module


class _Writer:
    def __init__(self, function: Any, bundled: bool, learning: Collection[int] | None) -> None:
        self.loop, self.learning = Loop(function), learning
        self.given = dict(zip(ARGUMENTS, function.args, strict=True))
        self.parameters_read = 1
        self.reads: list[tuple[Captured, Lanes]] = []
        self.turn = self.loop.inside.phi(LONG)
        self.place = self.loop.inside.mul(self.turn, LONG(WIDTH))
        self.arguments = self._arguments(bundled)

    def write(self, steps: tuple[Step, ...]) -> None:
        values: list[Any] = []
        for step in steps:
            values.append(self._value(step, [values[number] for number in step.operands]))
        score, _, _, query, key = self.arguments
        live = compare("!=", score, -math.inf) & (query > -1) & (key > -1)
        if self.learning is None:
            self._store("plain", score)
            self._store("strip", where(live, values[-1], score))
            self._report_faults(live)
        else:
            found = gradients(values[-1], self._load("strip"))
            self._store("strip", where(live, found.get(score, 0.0), 0.0))
            for tensor, value in self.reads:
                if value.learns and value in found:
                    tensor.add_gradient(where(live, found[value], 0.0))
        self._close()

    def _arguments(self, bundled: bool) -> list[Lanes]:
        before, inside, given = self.loop.before, self.loop.inside, self.given

        def index(value: Any, **varies: bool) -> Lanes:
            return Lanes(self.loop, value, torch.int64, SMALL, **varies)

        def one(b: Any, number: Any) -> Any:
            return everywhere(b, b.trunc(number, INT))

        def each(b: Any, first: Any) -> Any:
            return b.trunc(b.load(b.bitcast(first, LONGS.as_pointer()), align=8), BITS)

        score = self._load("strip" if self.learning is None else "plain")
        score.learns = True
        key = inside.gep(given["keys"], [self.place if bundled else self.turn])
        key = each(inside, key) if bundled else one(inside, inside.load(key))
        return [
            score,
            index(one(before, given["sample"])),
            index(one(before, given["head"])),
            index(each(before, given["queries"]), by_lane=True),
            index(key, by_key=True, by_lane=bundled),
        ]

    def _value(self, step: Step, operands: list[Any]) -> Any:
        match step.op:
            case "argument":
                return self.arguments[step.slot]
            case "number":
                return self._number(step.note)
            case "tensor":
                return self._read_if_whole(self._captured(step.slot, *step.note))
            case "constant":
                return _dtype(step.note) if str(step.note).startswith("torch.") else step.note
            case "tuple" | "list":
                return tuple(operands)
            case "getitem" if isinstance(operands[0], Captured):
                tensor, key = operands
                for index in key if isinstance(key, tuple) else [key]:
                    tensor = tensor.indexed(index)
                return self._read_if_whole(tensor)
        return self._call(step, [self._single(x) for x in operands])

    def _call(self, step: Step, operands: list[Any]) -> Lanes:
        if step.op not in FUNCTIONS:
            raise Uncompilable(f"calls {step.op}")
        unnamed, named = by_keyword(step, operands)
        try:
            inspect.signature(FUNCTIONS[step.op]).bind(*unnamed, **named)
        except TypeError:
            raise Uncompilable(f"calls {step.op} with other arguments than the usual") from None
        return FUNCTIONS[step.op](*unnamed, **named)

    def _single(self, x: Any) -> Any:
        """A tensor with axes is a number if it holds one, as a `Parameter` of shape `(1,)` does."""
        while isinstance(x, Captured):
            if not x.is_single:
                raise Uncompilable("computes with a whole tensor")
            x = self._read_if_whole(x.indexed(self.loop.constant(0)))
        return x

    def _read_if_whole(self, tensor: Captured) -> Captured | Lanes:
        if tensor.sizes:
            return tensor
        self.reads.append((tensor, tensor.read()))
        return self.reads[-1][1]

    def _parameter(self) -> Any:
        b, self.parameters_read = self.loop.before, self.parameters_read + 1
        return b.load(b.gep(self.given["parameters"], [LONG(self.parameters_read - 1)]))

    def _number(self, kind: str) -> Lanes:
        b, word = self.loop.before, self._parameter()
        if kind == "float":
            number = b.fptrunc(b.bitcast(word, ir.DoubleType()), FLOAT)
            return Lanes(self.loop, everywhere(b, number), torch.float32)
        word, most = (b.trunc(word, INT), SMALL) if kind == "int" else (word, UNBOUNDED)
        return Lanes(self.loop, everywhere(b, word), torch.int64, most, weak=True)

    def _captured(self, number: int, dtype: str, axes: int, is_single: bool) -> Captured:
        b = self.loop.before
        address, sums, bytes_a_task = (self._parameter() for _ in range(3))
        own_sums = b.add(sums, b.mul(bytes_a_task, self.given["task"]))
        return Captured(
            number=number,
            dtype=_dtype(dtype),
            is_single=is_single,
            address=address,
            gradient=own_sums if number in (self.learning or ()) else None,
            sizes=[self._number("int") for _ in range(axes)],
            place=self.loop.constant(0),
            outside=self.loop.constant(False),
        )

    def _load(self, strip: str) -> Lanes:
        value = emit_load(self.loop.inside, self.given[strip], self.place)
        return Lanes(self.loop, value, torch.float32, by_key=True, by_lane=True)

    def _store(self, strip: str, lanes: Lanes) -> None:
        emit_store(self.loop.inside, self.given[strip], self.place, lanes.value)

    def _report_faults(self, live: Lanes) -> None:
        b, nowhere = self.loop.after, filled(0, TRUTHS)
        found = [
            (number, carried(self.loop, nowhere, ir.IRBuilder.or_, (live & fault).value))
            for number, fault in self.loop.faults
        ]
        for number, lanes in found:
            with b.if_then(cgutils.is_not_null(b, b.bitcast(lanes, ir.IntType(WIDTH)))):
                b.store(LONG(number), self.given["parameters"])

    def _close(self) -> None:
        before, inside = self.loop.before, self.loop.inside
        before.branch(self.turn.parent)
        following = inside.add(self.turn, LONG(1))
        self.turn.add_incoming(LONG(0), before.block)
        self.turn.add_incoming(following, inside.block)
        more = inside.icmp_signed("<", following, self.given["count"])
        inside.cbranch(more, self.turn.parent, before.function.blocks[2])
        self.loop.after.ret_void()


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype
