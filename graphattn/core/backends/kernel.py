"""A fused kernel as a torch operator, so that autograd and `torch.compile` can use it."""

import operator
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphattn.core.backends import leaves
from graphattn.core.backends import torch as plain_torch
from graphattn.core.backends.call import Call
from graphattn.core.backends.fused import new_features
from graphattn.core.tensors.precision import no_autocast
from graphattn.core.tensors.tracing import is_eager

Inputs = TypeVar("Inputs")
Gradients = Mapping[str, Tensor | Sequence[Tensor]]

FEATURES = ("q", "k", "v", "ranking_q", "ranking_k")
"""The gradients of these fields are laid out as `new_features`; all others are contiguous."""

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    Sequence[int]: "int[]",
    Sequence[float]: "float[]",
}


class Kernel(Generic[Inputs]):
    """Two passes over a record of inputs. It defines `torch.ops.graphattn.<name>`.

    Args:
        name: The operator's. Its backward pass is the operator `<name>_backward`.
        inputs: A dataclass or named tuple, with fields of the types in `_SCHEMA_TYPES`.
        forward: From the inputs to the output, followed by any notes for `backward`.
        backward: From the inputs, the output's gradient, what was kept and the names of the fields
            whose gradients are wanted, to those gradients by name. Others are ignored.
        new_results: Empty tensors shaped as `forward`'s.
        keeps_output: Whether what is kept starts with the output, before the notes.
    """

    def __init__(
        self,
        name: str,
        inputs: type[Inputs],
        forward: Callable[[Inputs], Sequence[Tensor]],
        backward: Callable[[Inputs, Tensor, Sequence[Tensor], Collection[str]], Gradients],
        new_results: Callable[[Inputs], Sequence[Tensor]],
        keeps_output: bool = False,
    ) -> None:
        self.name, self.forward, self.backward = name, forward, backward
        self.inputs: Any = inputs
        self.first_kept = 0 if keeps_output else 1
        # A last field, `plans`, is for eager calls alone.
        hints = typing.get_type_hints(inputs)
        self.fields = fields = {name: kind for name, kind in hints.items() if name != "plans"}
        self.values_of = operator.attrgetter(*hints)
        self.with_tensors = [
            (place, name)
            for place, (name, kind) in enumerate(fields.items())
            if _SCHEMA_TYPES[kind].startswith("Tensor")
        ]
        arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in fields.items())
        _define(
            f"{name}_backward",
            f"(Tensor d_out, Tensor[] kept, str wanted, {arguments}) -> Tensor[]",
            run=self._listed_gradients,
            fake=self._new_gradients,
            backward=_no_second_derivative,
        )
        _define(
            name,
            f"({arguments}) -> Tensor[]",
            run=lambda *args: list(forward(self.inputs(*args))),
            fake=lambda *args: list(new_results(self.inputs(*args))),
            backward=self._operator_backward,
            keep=self._operator_keep,
        )

    def __call__(self, inputs: Inputs, call: Call) -> Tensor:
        """The output. `call` is what `inputs` were made from."""
        if not is_eager(call.v) or not (torch.is_grad_enabled() or call.log is not None):
            return self.results(inputs, call.v)[0]
        tensors: list[Tensor] = []
        recipe = Recipe(self, inputs, tensors)
        if recipe.wanted and not call.forced:
            recipe.replay = leaves.take(call._replace(log=None), tensors, learning_only=True)
        out = recipe(tensors)
        if call.log is not None:
            call.log.append(Launched(recipe, tensors, out))
        return out

    def results(self, inputs: Inputs, like: Tensor) -> Sequence[Tensor]:
        """The output and the notes. They have a gradient only in a trace."""
        if is_eager(like):
            return self.forward(inputs)
        results: list[Tensor] = getattr(torch.ops.graphattn, self.name)(*self.arguments(inputs))
        return results

    def arguments(self, inputs: Inputs) -> list[Any]:
        """Those of the operator."""
        return [getattr(inputs, name) for name in self.fields]

    def gradients(
        self, inputs: Any, d_out: Tensor, kept: Sequence[Tensor], wanted: Collection[str]
    ) -> Gradients:
        """`backward`, through its operator unless that would be mere overhead."""
        # With gradients on, a second derivative may follow, which the operator refuses.
        if is_eager(d_out) and not torch.is_grad_enabled():
            return self.backward(inputs, d_out, kept, wanted)
        backward = getattr(torch.ops.graphattn, f"{self.name}_backward")
        found = iter(backward(d_out, list(kept), " ".join(wanted), *self.arguments(inputs)))
        return {name: [next(found) for _ in _each(getattr(inputs, name))] for name in wanted}

    def _listed_gradients(
        self, d_out: Tensor, kept: list[Tensor], wanted: str, *args: Any
    ) -> list[Tensor]:
        found = self.backward(self.inputs(*args), d_out, kept, wanted.split())
        return [gradient for name in wanted.split() for gradient in _each(found[name])]

    def _new_gradients(
        self, d_out: Tensor, kept: list[Tensor], wanted: str, *args: Any
    ) -> list[Tensor]:
        return [
            new_features(tensor) if name in FEATURES else tensor.new_empty(tensor.shape)
            for name in wanted.split()
            for tensor in _each(getattr(self.inputs(*args), name))
        ]

    def _operator_keep(self, ctx: Any, inputs: Any, output: list[Tensor]) -> None:
        tensors: list[Tensor] = []
        ctx.recipe = Recipe(self, self.inputs(*inputs), tensors)
        ctx.count = len(tensors)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*tensors, *output[self.first_kept :])

    def _operator_backward(self, ctx: Any, d_results: Sequence[Tensor]) -> tuple[Any, ...]:
        saved, wanted = ctx.saved_tensors, list(ctx.recipe.wanted)
        inputs = ctx.recipe.filled(saved)
        found = self.gradients(inputs, d_results[0], saved[ctx.count :], wanted)
        gradients: list[Any] = []
        for name, kind in self.fields.items():
            own = list(_each(found[name])) if name in wanted else None
            if kind == Sequence[Tensor]:
                gradients.append(own or [None] * len(getattr(inputs, name)))
            else:
                gradients.append(own[0] if own else None)
        return tuple(gradients)


class Recipe:
    """A kernel's inputs without their tensors, which go to `tensors`, each once."""

    def __init__(self, kernel: Kernel[Any], inputs: Any, tensors: list[Tensor]) -> None:
        self.kernel, self.rest = kernel, list(kernel.values_of(inputs))
        self.slots: list[tuple[int, Any]] = []
        """For each field with tensors: its place, and their number or numbers."""
        self.wanted: dict[str, list[int]] = {}
        """The fields that take a gradient, with the numbers of their tensors."""
        self.replay: Call | None = None
        """The call without the tensors that learn, for a second derivative."""
        numbers: dict[int, int] = {}
        for place, name in kernel.with_tensors:
            if (value := self.rest[place]) is None:
                continue
            own, learns = [], False
            for tensor in _each(value):
                if numbers.setdefault(id(tensor), len(tensors)) == len(tensors):
                    tensors.append(tensor)
                own.append(numbers[id(tensor)])
                learns = learns or tensor.requires_grad
            if own:
                self.rest[place] = None
                self.slots.append((place, own[0] if isinstance(value, Tensor) else own))
            if learns:
                self.wanted[name] = own

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        fields = self.rest.copy()
        for place, own in self.slots:
            fields[place] = tensors[own] if type(own) is int else [tensors[n] for n in own]
        return self.kernel.inputs(*fields)

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        if not (self.wanted and torch.is_grad_enabled()):
            return self.kernel.forward(self.filled(tensors))[0]
        out: Tensor = _Eager.apply(self, *tensors)
        return out


class Launched(NamedTuple):
    recipe: Recipe
    tensors: list[Tensor]
    out: Tensor


class _Eager(torch.autograd.Function):
    """A kernel without the dispatcher, whose handling of lists is slow."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Tensor) -> Tensor:
        ctx.recipe, results = recipe, recipe.kernel.forward(recipe.filled(tensors))
        ctx.save_for_backward(*tensors, *results[recipe.kernel.first_kept :])
        return results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        recipe, count, saved = ctx.recipe, len(ctx.needs_input_grad) - 1, ctx.saved_tensors
        if recipe.replay is not None and (torch.is_grad_enabled() or not has_memory(d_out)):
            return None, *_replayed(recipe.replay, saved[:count], d_out)
        found = recipe.kernel.gradients(recipe.filled(saved), d_out, saved[count:], recipe.wanted)
        sums: list[Tensor | None] = [None] * count
        for name, numbers in recipe.wanted.items():
            for number, own in zip(numbers, _each(found[name]), strict=True):
                sums[number] = own if sums[number] is None else sums[number] + own
        return None, *sums


def _replayed(skeleton: Call, tensors: Sequence[Tensor], d_out: Tensor) -> list[Tensor | None]:
    """The gradients by plain torch, which can differentiate them again, or take them in batches."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), no_autocast(d_out.device), sdpa_kernel(SDPBackend.MATH):
        # One tensor may derive from another. An alias of each gets only its own part.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        call = leaves.fill(skeleton, aliases)
        out = plain_torch.paths()[call.form.layout].run(call).to(d_out.dtype).expand(d_out.shape)
    if not out.requires_grad:
        return [None] * len(tensors)
    learning = [alias for alias in aliases if alias.requires_grad]
    found = iter(torch.autograd.grad(out, learning, d_out, create_graph=again, allow_unused=True))
    return [next(found) if alias.requires_grad else None for alias in aliases]


def has_memory(tensor: Tensor) -> bool:
    """False for a batch of gradients, as in a vectorised Jacobian."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _each(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else (value,)


def _define(
    name: str,
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    keep: Callable[..., None] | None = None,
) -> None:
    """`torch.library.custom_op` would do, but it takes seconds to import the compiler."""
    qualified = f"graphattn::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, backward, setup_context=keep)


def _no_second_derivative(*args: object) -> NoReturn:
    raise RuntimeError('the fused kernels have no second derivative; use backend="torch"')
