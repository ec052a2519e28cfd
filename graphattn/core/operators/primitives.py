"""The three primitives that every operator rests on, and attention, which is one of them."""

from collections.abc import Sequence
from types import NoneType
from typing import Any, Literal, overload

import torch
from torch import Tensor

from graphattn.core.backends import dispatch
from graphattn.core.backends.call import Additive, Call, Dot, Given, Leaky, Score, draw_dropout
from graphattn.core.backends.weights import weighted_form
from graphattn.core.forms.base import Form
from graphattn.core.forms.edges import Edges
from graphattn.core.forms.lists import as_edges
from graphattn.core.graphs import scope
from graphattn.core.graphs.graph import Graph, form_of, scope_of
from graphattn.core.graphs.scope import Scope
from graphattn.core.operators import shortcuts
from graphattn.core.operators.arguments import (
    Bias,
    Features,
    ScoreMod,
    additive_score,
    check_fits,
    check_nodes,
    check_shared,
    checked_features,
    customised,
    dot_score,
    edge_values,
)
from graphattn.core.tensors.checks import check_alike, check_planes
from graphattn.core.tensors.precision import autocast, wide, widened
from graphattn.core.tensors.private import uncompiled_on_old_torch
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, check_probability


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Graph,
    bias: Bias | None = ...,
    backend: str = ...,
    *,
    dropout: float = ...,
    return_weights: Literal[False] = ...,
    edge_bias: Tensor | None = ...,
    scale: float | None = ...,
    score_mod: ScoreMod | None = ...,
    sinks: Tensor | None = ...,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Graph,
    bias: Bias | None = ...,
    backend: str = ...,
    *,
    dropout: float = ...,
    return_weights: Literal[True],
    edge_bias: Tensor | None = ...,
    scale: float | None = ...,
    score_mod: ScoreMod | None = ...,
    sinks: Tensor | None = ...,
) -> tuple[Tensor, Graph]: ...
@uncompiled_on_old_torch
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Graph,
    bias: Bias | None = None,
    backend: str = "auto",
    *,
    dropout: float = 0.0,
    return_weights: bool = False,
    edge_bias: Tensor | None = None,
    scale: float | None = None,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
) -> Tensor | tuple[Tensor, Graph]:
    """Scaled dot-product attention along the edges of `graph`: `Σⱼ softmaxⱼ(qᵢ·kⱼ/√d + bias) vⱼ`.

    Inside a layer's operator, the defaults of `backend` and `dropout` mean the layer's. Under
    autocast, `q`, `k` and `v` take its dtype, as in `scaled_dot_product_attention`.

    Args:
        q: `(batch, heads, graph.updates, head_dim)`, with any strides.
        k: `(batch, heads, graph.sensors, head_dim)`. With fewer heads than `q`, each serves a group
            of consecutive ones.
        v: As `k`; its `head_dim` may differ.
        graph: Who hears whom. A node that hears nobody receives zero. Weights count as in
            `softmax_sum`.
        bias: For a pattern, `(heads, update cells, sensor cells)`, each in row-major order of the
            kernel, or a sequence of those for several kernels. For a mask with a batch axis,
            `(batch or 1, heads or 1, queries, keys)`. A function is a second `score_mod`.
        backend: `"auto"`, `"reference"`, `"torch"`, `"dgl"`, `"numba"` or `"triton"`.
        dropout: The probability of dropping each edge's attention.
        return_weights: Also return the graph weighted by the attention, before dropout.
        edge_bias: `(heads, edges)` or `(batch, heads, edges)` to add to the scores, in the order of
            `graph.edges()`.
        scale: What to multiply `q·k` by, in place of `1/√d`.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)`, as in FlexAttention: what becomes of
            each edge's scaled `q·k`, before any bias is added. Tensors that it reads get gradients.
        sinks: `(heads,)`: one more logit in each softmax, which takes attention but has no value.

    Returns:
        `(batch, heads, graph.updates, head_dim)`, and the weighted graph if it was asked for.

    Examples:
        >>> import torch, graphattn as ga
        >>> q, k, v = torch.randn(3, 2, 4, 5 * 9, 32)
        >>> graph = ga.Graph.from_pattern("octagon", grid=(5, 9))
        >>> out, weighted = ga.attention(q, k, v, graph, return_weights=True)
        >>> out.shape, weighted.weights.shape
        (torch.Size([2, 4, 45, 32]), torch.Size([2, 4, 663]))
    """

    def checked() -> tuple[Scope, Call]:
        asked, form = _in_scope(graph)
        values, rate = autocast(v), check_probability("dropout", dropout)
        score = _dot(form, values, autocast(q), autocast(k), scale, bias)
        return asked, _softmax_call(asked, form, score, values, edge_bias, rate)

    def long_way(log: list[Any] | None) -> Tensor:
        asked, call = checked()
        return _run(asked, call._replace(log=log), backend)

    plain = not callable(bias) and edge_bias is None and score_mod is None and sinks is None
    if plain and not (return_weights or dropout) and _stands_alone(graph, backend, scale):
        tables = [] if bias is None else bias if isinstance(bias, list | tuple) else [bias]
        options, given = (backend, scale, isinstance(bias, Tensor)), (q, k, v, *tables)
        return shortcuts.run(graph._shortcuts, graph._form, options, given, long_way)
    asked, call = checked()
    call = customised(call, bias, score_mod, sinks)
    out = _run(asked, call, backend)
    return (out, Graph(weighted_form(call))) if return_weights else out


def _stands_alone(graph: Graph, backend: str, scale: float | None) -> bool:
    """Whether it is an eager call outside a layer, with options that can be a key."""
    usual = isinstance(graph, Graph) and type(backend) is str and type(scale) in (float, NoneType)
    return usual and not torch.compiler.is_compiling() and scope.asks_nothing(graph._scope)


@uncompiled_on_old_torch
def attention_with_lse(
    q: Tensor, k: Tensor, v: Tensor, graph: Graph, scale: float | None, score_mod: ScoreMod | None
) -> tuple[Tensor, Tensor]:
    """`attention` on a mask, and the log-sum-exp of each query's scores in float32 or better."""
    asked, form = _in_scope(graph)
    q, k, v = autocast(q), autocast(k), autocast(v)
    call = _softmax_call(asked, form, _dot(form, v, q, k, scale, None), widened(v), None, 0.0)
    both = _run(asked, customised(call, None, score_mod)._replace(with_lse=True), None)
    return both[..., :-1].to(v.dtype).contiguous(), both[..., -1].contiguous()


@uncompiled_on_old_torch
def edge_scores(
    graph: Graph,
    q: Tensor,
    k: Tensor,
    *,
    scale: float | None = None,
    backend: str | None = None,
    vector: Tensor | None = None,
    negative_slope: float | None = None,
    edge_features: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`qᵢ·kⱼ/√d` on each edge, to make a score of one's own from.

    Args:
        graph: One whose edges the whole batch shares, such as a pattern or an edge list.
        q: As in `attention`.
        k: As in `attention`.
        scale: What to multiply `q·k` by, in place of `1/√d`.
        backend: As in `attention`. By default the layer's, or else `"auto"`.
        vector: `(heads, head_dim)`, for GATv2's `vector·LeakyReLU(qᵢ + kⱼ)` in place of `q·k`.
        negative_slope: As in `softmax_sum`; only with `vector`.
        edge_features: `(e, to_keys)`, as in `softmax_sum`.

    Returns:
        `(batch, heads, edges)` in the order of `graph.edges()`, with 0 on the edges of padding.

    Examples:
        >>> import torch, graphattn as ga
        >>> x = torch.tensor([1.0, 3.0]).view(1, 1, 2, 1)
        >>> ga.edge_scores(ga.Graph.full(2), x, x).flatten()
        tensor([1., 3., 3., 9.])
    """
    asked, form = _in_scope(graph)
    check_shared(form, "edge_scores")
    q, k = autocast(q), autocast(k)
    if (scale if vector is not None else negative_slope) is not None:
        raise InputError("give either scale=, or vector= with any negative_slope=")
    score: Score = dot_score(form, q, k, scale)
    if vector is not None:
        score = additive_score(form, (q, k, vector), k, negative_slope, False)
    features = None if edge_features is None else (*edge_features, None)
    call = _on_edge_list(_checked(form, "scores", score, k, q.shape[1]), features)
    return dispatch.run(call, _backend(asked, backend))


@uncompiled_on_old_torch
def softmax_sum(
    graph: Graph,
    v: Tensor,
    *,
    dot: tuple[Tensor, Tensor] | None = None,
    additive: Sequence[Tensor] | None = None,
    bias: Bias | None = None,
    backend: str | None = None,
    scores: Tensor | None = None,
    edge_bias: Tensor | None = None,
    scale: float | None = None,
    negative_slope: float | None = None,
    edge_features: Features | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`Σⱼ softmaxⱼ(scoreᵢⱼ) vⱼ` over the edges into each node `i`, with one kind of score.

    An edge of weight `w` counts as `w` edges: `log w` is added to its score. Only `dot` on a Top-k
    graph leaves the weights out, since they come from the same products.

    Args:
        graph: Who hears whom.
        v: `(batch, heads, graph.sensors, head_dim)`. The result has `graph.updates` tokens.
        dot: `(q, k)` for the score `qᵢ·kⱼ/√d + bias`.
        additive: `(s, t)`, each `(batch, heads, nodes)`, for GAT's `LeakyReLU(sᵢ + tⱼ)`. Or
            `(q, k, a)`, with `a` as `(heads, head_dim)`, for GATv2's `a·LeakyReLU(qᵢ + kⱼ)`.
        bias: As in `attention`; only with `dot`.
        backend: As in `attention`. By default the layer's, or else `"auto"`.
        scores: Any scores, as `(heads, edges)` or `(batch, heads, edges)` in the order of
            `graph.edges()`. −∞ removes an edge.
        edge_bias: As in `attention`; with any kind of score.
        scale: As in `attention`; only with `dot`.
        negative_slope: That of the LeakyReLU, by default 0.2; only with `additive`.
        edge_features: `(e, to_keys, to_values)`. Each edge adds `to_keys·e` to its `kⱼ` or `tⱼ`,
            and `to_values·e` to its `vⱼ`. `e` is `(edges, edge_dim)` or `(batch, edges, edge_dim)`
            in the order of `graph.edges()`. Each matrix is `(heads, head_dim, edge_dim)` or None;
            the `head_dim` of `t` is 1.
        dropout: As in `attention`.

    Examples:
        >>> import torch, graphattn as ga
        >>> v, even = torch.tensor([1.0, 2.0, 6.0]).view(1, 1, 3, 1), torch.zeros(1, 1, 3)
        >>> ga.softmax_sum(ga.Graph.full(3), v, additive=(even, even)).flatten()
        tensor([3., 3., 3.])
    """
    asked, form = _in_scope(graph)
    kinds = sum([kind is not None for kind in (dot, additive, scores)])
    if kinds != 1 or (dot is None and (bias is not None or scale is not None)):
        raise InputError(
            "give either dot=(q, k), with any bias and scale, or additive=(s, t), or scores="
        )
    if negative_slope is not None and additive is None:
        raise InputError("negative_slope= goes with additive=")
    check_nodes(form, "sensor", "v", v)
    score: Score
    if dot is not None:
        v = autocast(v)
        score = _dot(form, v, autocast(dot[0]), autocast(dot[1]), scale, bias)
    elif additive is not None:
        score = additive_score(form, additive, v, negative_slope, edge_features is not None)
    else:
        score = Given(edge_values(form, "scores=", scores, v))
    call = _softmax_call(asked, form, score, v, edge_bias, check_probability("dropout", dropout))
    return _run(asked, _on_edge_list(customised(call, bias), edge_features), backend)


@uncompiled_on_old_torch
def weighted_sum(
    graph: Graph,
    v: Tensor,
    *,
    self_loops: bool = True,
    backend: str | None = None,
    weights: Tensor | None = None,
    normalise: bool = False,
) -> Tensor:
    """`Σⱼ wᵢⱼ vⱼ` over the edges into each node `i`; `w` is 1 on an unweighted graph.

    Args:
        graph: Who hears whom.
        v: `(batch, heads, graph.sensors, head_dim)`. The result has `graph.updates` tokens.
        self_loops: Whether an edge from a node to itself counts. Two node sets have none.
        backend: As in `attention`. By default the layer's, or else `"auto"`.
        weights: `(heads, edges)` or `(batch, heads, edges)` of any sign, in the order of
            `graph.edges()`, in place of the graph's own. A layer's dropout acts on them.
        normalise: Divide each `wᵢⱼ` by the root of `graph.degrees()` into `i` and out of `j`, as
            GCN does. It goes with neither `weights` nor `self_loops=False`.

    Examples:
        >>> import torch, graphattn as ga
        >>> v = torch.tensor([1.0, 2.0, 6.0]).view(1, 1, 3, 1)
        >>> ga.weighted_sum(ga.Graph.full(3), v, self_loops=False).flatten()
        tensor([8., 7., 3.])
    """
    asked, form = _in_scope(graph)
    check_nodes(form, "sensor", "v", v)
    if normalise:
        if weights is not None or not self_loops:
            raise InputError("normalise=True goes with neither weights= nor self_loops=False")
        if (
            not isinstance(form, Edges)
            or form.values is not None
            or form.masked
            or asked.wants_weights
        ):
            into, out_of = (
                degree.masked_fill(degree == 0, 1).rsqrt()[..., None]
                for degree in graph.degrees(v.device, wide(v.dtype))
            )
            return (into * weighted_sum(graph, out_of * v, backend=backend)).to(v.dtype)
        form = form.normalised(v.device, wide(v.dtype))
    score = Given(None if weights is None else edge_values(form, "weights=", weights, v))
    call = _checked(form, "weighted_sum", score, v, _heads(form, score, v))
    call = call._replace(self_loops=bool(self_loops) or not form.one_set)
    return _run(asked, call if weights is None else _with_dropout(asked, call, 0.0), backend)


def _in_scope(graph: Graph) -> tuple[Scope, Form]:
    asked = scope_of(graph)
    return asked, asked.applied_to(form_of(graph))


def _backend(asked: Scope, backend: str | None) -> str:
    return asked.backend if backend is None or backend == "auto" else backend


def _dot(
    form: Form, v: Tensor, q: Tensor, k: Tensor, scale: float | None, bias: Bias | None
) -> Dot:
    score = dot_score(form, q, k, scale, bias)
    check_nodes(form, "sensor", "v", v)
    check_alike("v", v, "q", q, "batch")
    return score


def _softmax_call(
    asked: Scope,
    form: Form,
    score: Score,
    v: Tensor,
    edge_bias: Tensor | None,
    dropout: float,
) -> Call:
    for bias in (edge_bias, asked.bias_on(form)):
        if bias is not None:
            bias = edge_values(form, "edge_bias=", bias, v)
            check_planes({"edge_bias=": bias}, v, _heads(form, score, v))
            bias = bias if score.on_edges is None else score.on_edges + bias
            score = score._replace(on_edges=bias)
    call = _checked(form, "softmax_sum", score, v, _heads(form, score, v))
    return _with_dropout(asked, call, dropout)


def _on_edge_list(call: Call, features: Features | None) -> Call:
    """`call` with any `features`, and on an edge list if only those can run it."""
    if features is not None:
        call = call._replace(features=checked_features(call, features))
    elif not isinstance(call.score, Leaky):
        return call
    if call.is_custom or (isinstance(call.score, Dot) and call.score.tables is not None):
        raise InputError("edge_features= takes no bias=; give it for each edge, as edge_bias=")
    return call._replace(form=as_edges(call.form, call.v.device))


def _heads(form: Form, score: Score, v: Tensor) -> int:
    """The heads of the result: the update nodes', or else the most that anything has."""
    if isinstance(score, Dot | Additive | Leaky):
        return score[0].shape[1]
    most = (
        len(form.parts) or form.planes()[1] if score.on_edges is None else score.on_edges.shape[1]
    )
    return most if most % v.shape[1] == 0 else v.shape[1]


def _checked(form: Form, primitive: str, score: Score, v: Tensor, heads: int) -> Call:
    heads = pinned([heads])[0]
    check_fits(form, v, heads)
    if score.on_edges is not None:
        check_planes({"the tensor of values on edges": score.on_edges}, v, heads)
    if form.parts and len(form.parts) != heads:
        raise InputError(f"there is a graph for each of {len(form.parts)} heads, got {heads} heads")
    return Call(form, primitive, score, v, heads)


def _with_dropout(asked: Scope, call: Call, dropout: float) -> Call:
    asked.used.append("dropout")
    if not (rate := dropout or asked.dropout):
        return call
    updates = call.v.shape[0], call.heads, call.form.updates
    return call._replace(dropout=draw_dropout(rate, updates, call.form.sensors, call.v))


def _run(asked: Scope, call: Call, backend: str | None) -> Tensor:
    if asked.wants_weights:
        asked.weights = weighted_form(call)
    return dispatch.run(call, _backend(asked, backend))
