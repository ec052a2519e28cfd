"""Fused kernels as torch operators, so that autograd and `torch.compile` can use them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphattn.backends.call import Additive, Call, Dot
from graphattn.backends.fused import TopKSettings, define_op, is_transformed, new_features, watched
from graphattn.graphs import tables
from graphattn.graphs.tiles import TileGraph
from graphattn.graphs.topk import TopKGraph, picks

_DIRECT: dict[str, Callable[..., Sequence[Tensor]]] = {}


class Kernel(NamedTuple):
    """A back end's two passes for one fused path."""

    forward: Callable[..., Sequence[Tensor]]
    """From the inputs to the output, followed by any notes for `backward`."""
    backward: Callable[..., list[Tensor]]
    """From `d_out`, what was kept, and the inputs to the gradients of the inputs."""
    new_notes: Callable[[Tensor], Sequence[Tensor]]
    """Empty notes, given `v`."""
    keeps_output: bool
    """Whether `backward` gets the output before the notes."""


def run(call: Call, family: str, dtype: torch.dtype) -> Tensor:
    """Run the operators that `define` made for `family`, with `q`, `k` and `v` in `dtype`."""
    graph, scores, v = call.graph, call.scores, call.v.to(dtype)
    if isinstance(graph, TileGraph) and isinstance(scores, Dot):
        biases = [bias.float() for bias in scores.biases or () if bias is not None]
        layout = (graph.pattern, graph.grid, graph.global_tokens)
        q, k = scores.q.to(dtype), scores.k.to(dtype)
        return _operator(family + "_tiles", v)(q, k, v, biases, graph.mask, *layout)[0]
    assert isinstance(graph, TopKGraph)
    assert isinstance(scores, Additive)
    q, k = ((x.detach() if graph.binary else x).to(dtype) for x in (graph.q, graph.k))
    terms = torch.stack([scores.update.float(), scores.sensor.float()], dim=2)
    calibration = [table.float() for table in graph.calibration or ()]
    settings = (picks(graph.amount, graph.nodes), graph.symmetrize, graph.self_loops, graph.binary)
    return _operator(family + "_topk", v)(q, k, v, terms, calibration, *settings)[0]


def define(family: str, *, tiles: Kernel, topk: Kernel) -> None:
    """Define `<family>_tiles` and `<family>_topk`, each with its `_backward`.

    The inputs of `tiles` are `q, k, v, biases, mask, groups`, and those of `topk` are
    `q, k, v, terms, tables, settings`.
    """

    def with_groups(*args: Any) -> tuple[Any, ...]:
        *tensors, pattern, grid, global_tokens = args
        return *tensors, tables.groups(pattern, tuple(grid), global_tokens, args[0].device)

    _define(
        f"{family}_tiles",
        "Tensor q, Tensor k, Tensor v, Tensor[] biases, Tensor? mask, "
        "str pattern, int[] grid, int global_tokens",
        tiles,
        with_groups,
        listed=3,
    )
    _define(
        f"{family}_topk",
        "Tensor q, Tensor k, Tensor v, Tensor terms, Tensor[] tables, "
        "int picks, str symmetrize, bool self_loops, bool binary",
        topk,
        lambda *args: (*args[:5], TopKSettings(*args[5:])),
        listed=4,
    )


def _define(
    name: str, arguments: str, kernel: Kernel, inputs_of: Callable[..., Any], listed: int
) -> None:
    """The arguments up to the list of tensors at place `listed` have gradients."""

    def run_forward(*args: Any) -> list[Tensor]:
        return list(kernel.forward(*inputs_of(*args)))

    def run_backward(d_out: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
        return kernel.backward(d_out, *kept, *inputs_of(*args))

    def keep(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
        kept = output if kernel.keeps_output else output[1:]
        masks = [x for x in inputs[listed + 1 :] if x is None or isinstance(x, Tensor)]
        ctx.kept, ctx.listed = len(kept), len(inputs[listed])
        ctx.settings = inputs[listed + 1 + len(masks) :]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*kept, *inputs[:listed], *inputs[listed], *masks)

    def backward(ctx: Any, d_results: Sequence[Tensor]) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        kept, single, several = (
            [next(saved) for _ in range(count)] for count in (ctx.kept, listed, ctx.listed)
        )
        others = (*saved, *ctx.settings)
        # With gradients on, a second derivative may follow, which the operator refuses.
        direct = _is_eager(d_results[0]) and not torch.is_grad_enabled()
        operator = run_backward if direct else getattr(torch.ops.graphattn, f"{name}_backward")
        gradients = operator(d_results[0], kept, *single, several, *others)
        return *gradients[:listed], gradients[listed:], *(None for _ in others)

    def new_gradients(d_out: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
        others = (*args[3:listed], *args[listed])
        return [*map(new_features, args[:3]), *(x.new_empty(x.shape) for x in others)]

    define_op(
        f"{name}_backward",
        f"(Tensor d_out, Tensor[] kept, {arguments}) -> Tensor[]",
        run=run_backward,
        fake=new_gradients,
    )
    define_op(
        name,
        f"({arguments}) -> Tensor[]",
        run=run_forward,
        fake=lambda q, k, v, *rest: [new_features(v), *kernel.new_notes(v)],
        keep=keep,
        backward=backward,
    )

    class Fused(torch.autograd.Function):
        """The same operator without the dispatcher, whose handling of lists is slow."""

        @staticmethod
        def forward(ctx: Any, args: tuple[Any, ...], *leaves: Tensor) -> tuple[Tensor, ...]:
            results = run_forward(*args)
            keep(ctx, args, results)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
            gradients = backward(ctx, d_results)
            return None, *gradients[:listed], *gradients[listed]

    _DIRECT[name] = lambda *args: Fused.apply(args, *args[:listed], *args[listed])


def _operator(name: str, v: Tensor) -> Callable[..., Sequence[Tensor]]:
    return _DIRECT[name] if _is_eager(v) else getattr(torch.ops.graphattn, name)


def _is_eager(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or watched() or is_transformed():
        return False
    return type(tensor) is Tensor
