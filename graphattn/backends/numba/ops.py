"""The kernels as torch operators, so that autograd and `torch.compile` can use them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphattn.backends.call import Additive, Call, Dot
from graphattn.backends.fused import TopKSettings, define_op, new_features
from graphattn.backends.numba import tiles, topk
from graphattn.graphs import tables
from graphattn.graphs.tiles import TileGraph
from graphattn.graphs.topk import TopKGraph, picks

_TILE_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor[] biases, Tensor? mask, "
    "str pattern, int[] grid, int global_tokens"
)
_TOPK_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor terms, Tensor[] tables, "
    "int picks, str symmetrize, bool self_loops, bool binary"
)


def run(call: Call) -> Tensor:
    graph, scores, v = call.graph, call.scores, call.v.float()
    out: Tensor
    if isinstance(graph, TileGraph) and isinstance(scores, Dot):
        biases = [bias.float() for bias in scores.biases or () if bias is not None]
        layout = (graph.pattern, graph.grid, graph.global_tokens)
        q, k = scores.q.float(), scores.k.float()
        out = torch.ops.graphattn.cpu_tiles(q, k, v, biases, graph.mask, *layout)
        return out
    assert isinstance(graph, TopKGraph)
    assert isinstance(scores, Additive)
    q, k = (x.detach().float() if graph.binary else x.float() for x in (graph.q, graph.k))
    terms = torch.stack([scores.update.float(), scores.sensor.float()], dim=2)
    calibration = [table.float() for table in graph.calibration or ()]
    settings = (picks(graph.amount, graph.nodes), graph.symmetrize, graph.self_loops, graph.binary)
    out, _ = torch.ops.graphattn.cpu_topk(q, k, v, terms, calibration, *settings)
    return out


def _groups(pattern: str, grid: Sequence[int], global_tokens: int) -> tuple[tables.Group, ...]:
    return tables.groups(pattern, tuple(grid), global_tokens, torch.device("cpu"))


def _gradients_like(features: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    return [*map(new_features, features), *(other.new_empty(other.shape) for other in others)]


def _keep_tiles(ctx: Any, inputs: Any, output: Tensor) -> None:
    q, k, v, biases, mask, *ctx.layout = inputs
    ctx.save_for_backward(q, k, v, mask, *biases)


def _tiles_backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    q, k, v, mask, *biases = ctx.saved_tensors
    gradients = torch.ops.graphattn.cpu_tiles_backward(d_out, q, k, v, biases, mask, *ctx.layout)
    return *gradients[:3], gradients[3:], None, None, None, None


def _keep_topk(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, terms, calibration, *ctx.settings = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], q, k, v, terms, *calibration)


def _topk_backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    gradients = torch.ops.graphattn.cpu_topk_backward(d_out, *saved[:5], saved[5:], *ctx.settings)
    return *gradients[:4], gradients[4:], None, None, None, None


define_op(
    "cpu_tiles_backward",
    f"(Tensor d_out, {_TILE_ARGUMENTS}) -> Tensor[]",
    run=lambda *args: tiles.backward(*args[:6], _groups(*args[6:])),
    fake=lambda d_out, q, k, v, biases, *rest: _gradients_like((q, k, v), biases),
)
define_op(
    "cpu_tiles",
    f"({_TILE_ARGUMENTS}) -> Tensor",
    run=lambda *args: tiles.forward(*args[:5], _groups(*args[5:])),
    fake=lambda q, k, v, *rest: new_features(v),
    keep=_keep_tiles,
    backward=_tiles_backward,
)
define_op(
    "cpu_topk_backward",
    f"(Tensor d_out, Tensor found, {_TOPK_ARGUMENTS}) -> Tensor[]",
    run=lambda *args: topk.backward(*args[:7], TopKSettings(*args[7:])),
    fake=lambda d_out, found, q, k, v, terms, calibration, *rest: _gradients_like(
        (q, k, v), (terms, *calibration)
    ),
)
define_op(
    "cpu_topk",
    f"({_TOPK_ARGUMENTS}) -> (Tensor, Tensor)",
    run=lambda *args: topk.forward(*args[:5], TopKSettings(*args[5:])),
    fake=lambda q, k, v, terms, *rest: (new_features(v), terms.new_empty(terms.shape)),
    keep=_keep_topk,
    backward=_topk_backward,
)
