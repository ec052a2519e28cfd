"""Running a user's function on stand-ins that write down what is done to them.

That takes some microseconds a step, so every call traces again and nothing can go stale.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphattn.core.scores.traced import SMALL, Traced
from graphattn.core.tensors.precision import wide
from graphattn.core.tensors.private import all_true, constant
from graphattn.errors import InputError

Device = torch.device | None

INDICES = (torch.int64,) * 4
"""The dtypes of `b`, `h`, `q_idx` and `kv_idx`."""
_METHODS = {"where": "where_self"}
"""The steps' names for methods whose arguments come in another order than the function's."""


def trace_score(score_mod: Any, like: Tensor) -> Traced:
    return _trace("score_mod", score_mod, (wide(like.dtype), *INDICES), like.device)


def trace_mask(mask_mod: Any) -> Traced:
    """Its device is that of the first tensor that it reads."""
    return _trace("mask_mod", mask_mod, INDICES, None)


def _trace(name: str, function: Any, dtypes: Sequence[torch.dtype], device: Device) -> Traced:
    if not callable(function):
        raise InputError(f"{name} must be a function, got {type(function).__name__}")
    tape = _Tape(name, dtypes, device)
    arguments = [tape.step("argument", (), slot, None) for slot in range(len(dtypes))]
    with _Indexing() if torch.compiler.is_compiling() else contextlib.nullcontext():
        result = function(*arguments)
    if not isinstance(result, (Value, Tensor, int, float)):
        raise InputError(f"{name} must return a tensor, got {type(result).__name__}")
    return tape.ending_in(result)


class _Tape:
    def __init__(self, name: str, dtypes: Sequence[torch.dtype], device: Device) -> None:
        self.name, self.dtypes, self.device = name, dtypes, device
        self.differentiable = torch.is_grad_enabled()
        self.steps: list[tuple[Any, ...]] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.objects: list[Any] = []

    def step(self, op: str, operands: tuple[int, ...], slot: int, note: Any) -> "Value":
        self.steps.append((op, operands, slot, note))
        return Value(self, len(self.steps) - 1)

    def call(self, name: str, function: Any, args: Sequence[Any], named: dict[str, Any]) -> "Value":
        if torch.is_grad_enabled() != self.differentiable:
            raise InputError(
                f"{self.name} cannot use no_grad or an autograd.Function; use .detach()"
            )
        if name == "pow" and type(args[-1]) in (int, float) and args[-1] in range(-8, 9):
            args = (args[0], self._constant(args[-1]))  # a few products, where the rest take a log
        operands = tuple([self._operand(x).number for x in (*args, *named.values())])
        return self.step(name, operands, _added(self.objects, function), tuple(named))

    def ending_in(self, result: Any) -> Traced:
        self.call("result", _as_tensor, (result, self.device), {})
        text = repr(tuple(self.steps))
        return Traced(text, tuple(self.tensors), tuple(self.numbers), tuple(self.objects))

    def _operand(self, x: Any) -> "Value":
        if isinstance(x, Value):
            return x
        if isinstance(x, Tensor):
            return self._tensor(x)
        if isinstance(x, (tuple, list)):
            items = tuple([self._operand(item).number for item in x])
            return self.step("tuple" if isinstance(x, tuple) else "list", items, 0, None)
        if type(x).__module__ == "numpy" and x.ndim == 0:
            x = x.item()
        if type(x) in (int, float):
            kind = "float" if isinstance(x, float) else "int" if abs(x) <= SMALL else "long"
            return self.step("number", (), _added(self.numbers, x), kind)
        return self._constant(x)

    def _tensor(self, x: Tensor) -> "Value":
        """Floats take the score's precision, so that all back ends round alike."""
        if x.is_floating_point() and self.dtypes[0].is_floating_point:
            x = x.to(self.dtypes[0])
        single = True if x.numel() == 1 else False  # noqa: SIM210 (the comparison may be symbolic)
        self.device, note = self.device or x.device, (str(x.dtype), x.ndim, single)
        return self.step("tensor", (), _added(self.tensors, x.to(self.device)), note)

    def _constant(self, x: Any) -> "Value":
        note = x if x is None or type(x) in (bool, int, float, str) else type(x).__name__
        note = str(x) if isinstance(x, torch.dtype) else note
        return self.step("constant", (), _added(self.objects, x), note)


def _added(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


def _as_tensor(x: Any, device: Device) -> Any:
    if isinstance(x, Value):
        return x
    x = x if isinstance(x, Tensor) else torch.tensor(x, device=device)
    if x.numel() != 1:
        raise InputError(f"a score or mask is one number for each pair, got shape {tuple(x.shape)}")
    return x.reshape(())


def _indexed(x: Any, key: Any) -> Any:
    """`x[key]`. Under `vmap`, that would ask an index without axes for its one value."""
    keys = key if isinstance(key, tuple) else (key,)
    given = [own for own in keys if not (isinstance(own, slice) and own == slice(None))]
    if not (isinstance(x, Tensor) and given and all(isinstance(g, (Tensor, int)) for g in given)):
        return x[key]
    indices = [None if isinstance(k, slice) else torch.as_tensor(k, device=x.device) for k in keys]
    if not torch.compiler.is_compiling() and type(x) in (Tensor, nn.Parameter) and not x.is_meta:
        for index, size in zip(indices, x.shape, strict=False):
            if index is not None:
                _check_range(index.long(), size)
    return torch.ops.aten.index(x, indices)


def _check_range(index: Tensor, size: int) -> None:
    """On a GPU, torch's own check would end all further use of the device."""
    rule = f"an axis of size {size:,} needs an index within it"
    if not all_true((index >= -size) & (index < size), rule):
        raise IndexError(rule)


def _operator(name: str, reflected: bool = False) -> Callable[..., "Value"]:
    builtin = getattr(operator, f"__{name}__")

    def function(*operands: Any) -> Any:
        """`torch.compile` cannot carry the builtin itself across a break in its graph."""
        return builtin(*operands)

    def method(self: "Value", *others: Any) -> "Value":
        return self.tape.call(name, function, (*others, self) if reflected else (self, *others), {})

    return method


class Value:
    """Stands for a tensor without axes: the result of one step."""

    def __init__(self, tape: _Tape, number: int) -> None:
        self.tape, self.number = tape, number

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "Value":
        name, named = _name_of(function), kwargs or {}
        tape = _tape_of([*args, *named.values()])
        assert tape is not None
        return tape.call(name, _indexed if name == "getitem" else function, args, named)

    def __getitem__(self, key: Any) -> "Value":
        return self.tape.call("getitem", _indexed, (self, key), {})

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape", "ndim", "dim", "size"):
            return getattr(self._example(), name)
        if name == "device":
            return self.tape.device or torch.device("cpu")
        if name in ("item", "tolist", "numpy"):
            self._has_no_value()
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"an argument of {self.tape.name} has no attribute {name!r}")
        plain = name.rstrip("_")

        def replayed(x: Any, *args: Any, **named: Any) -> Any:
            return getattr(x, plain)(*args, **named)

        def method(*args: Any, **named: Any) -> "Value":
            if plain in ("to", "type_as") and args and isinstance(args[0], Tensor):
                return self.to(args[0].dtype)  # type: ignore[no-any-return]
            result = self.tape.call(_METHODS.get(plain, plain), replayed, (self, *args), named)
            if plain != name:  # in place
                self.number = result.number
            return result

        return method

    def _example(self) -> Tensor:
        """A tensor of this one's shape and dtype, on the meta device."""
        tape = self.tape
        arguments = [torch.empty((), dtype=dtype, device="meta") for dtype in tape.dtypes]
        if self.number < len(arguments):
            return arguments[self.number]
        meta = torch.device("meta")
        objects = [meta if isinstance(x, torch.device) else x for x in tape.objects]
        tensors = [x.to(meta) for x in tape.tensors]
        text = repr(tuple(tape.steps[: self.number + 1]))
        example: Tensor = Traced(text, tuple(tensors), tuple(tape.numbers), tuple(objects))(
            *arguments
        )
        return example

    def _has_no_value(self) -> NoReturn:
        raise InputError(
            f"{self.tape.name} runs on all pairs at once, so its arguments have no single value "
            "for if, and, or, math or a list's index; use torch.where, &, | and tensors"
        )

    __bool__ = __float__ = __int__ = __iter__ = _has_no_value
    __array_ufunc__ = None  # so that a NumPy number leaves its operators to us
    __hash__ = object.__hash__

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_operator, ("neg", "pos", "abs", "invert"))


@constant
def _name_of(function: Any) -> str:
    name: str = function.__name__.strip("_")
    return _METHODS[name] if function is Tensor.where else name


class _Indexing(TorchFunctionMode):
    """`torch.compile` does not look for a `Value` in an index by itself."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _tape_of([*args, *(kwargs or {}).values()]) is None:
            return function(*args, **(kwargs or {}))
        return Value.__torch_function__(function, types, args, kwargs)


def _tape_of(items: Sequence[Any]) -> _Tape | None:
    for item in items:
        if isinstance(item, Value):
            return item.tape
        if isinstance(item, (tuple, list)) and (tape := _tape_of(item)) is not None:
            return tape
    return None
