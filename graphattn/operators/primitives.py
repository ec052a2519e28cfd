"""The two sums that every operator rests on. All checks on their input happen here."""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from graphattn.backends import dispatch
from graphattn.backends.call import Additive, Call, Dot
from graphattn.backends.weights import weighted_graph
from graphattn.errors import InputError, check_probability
from graphattn.graphs.checks import check_alike, check_device, check_features, check_floating
from graphattn.graphs.graph import Graph
from graphattn.graphs.tiles import Biases, TileGraph

Bias = Tensor | Sequence[Tensor]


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
) -> tuple[Tensor, Graph]: ...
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
) -> Tensor | tuple[Tensor, Graph]:
    """Scaled dot-product attention along the edges of `graph`: `Σⱼ softmaxⱼ(qᵢ·kⱼ/√d + bias) vⱼ`.

    Args:
        q: `(batch, heads, nodes, head_dim)`, with any strides.
        k: As `q`.
        v: As `q`; its `head_dim` may differ.
        graph: Who hears whom. A node that hears nobody receives zero.
        bias: For a pattern, `(heads, update cells, sensor cells)`, each in row-major order of the
            kernel, or a sequence of those for several kernels.
        backend: `"auto"`, `"reference"`, `"torch"`, `"dgl"`, `"numba"` or `"triton"`.
        dropout: The probability of dropping each edge's attention.
        return_weights: Also return the graph weighted by the attention, before dropout.

    Returns:
        `(batch, heads, nodes, head_dim)`, and the weighted graph if it was asked for.

    Examples:
        >>> import torch, graphattn as ga
        >>> q, k, v = torch.randn(3, 2, 4, 5 * 9, 32)
        >>> graph = ga.Graph.from_pattern("octagon", grid=(5, 9))
        >>> out, weighted = ga.attention(q, k, v, graph, return_weights=True)
        >>> out.shape, weighted.weights.shape
        (torch.Size([2, 4, 45, 32]), torch.Size([2, 4, 663]))
    """
    _check_values(graph, v, q=q, k=k)
    call = Call(graph, v, _dot(graph, v, q, k, bias), dropout=check_probability("dropout", dropout))
    out = dispatch.run(call, backend)
    return (out, weighted_graph(call)) if return_weights else out


def softmax_sum(
    graph: Graph,
    v: Tensor,
    *,
    dot: tuple[Tensor, Tensor] | None = None,
    additive: tuple[Tensor, Tensor] | None = None,
    bias: Bias | None = None,
    backend: str | None = None,
) -> Tensor:
    """`Σⱼ softmaxⱼ(scoreᵢⱼ) vⱼ` over the edges into each node `i`, with one kind of score.

    Args:
        graph: Who hears whom.
        v: `(batch, heads, nodes, head_dim)`, as is the result.
        dot: `(q, k)` for the score `qᵢ·kⱼ/√d + bias`, which ignores the edges' weights.
        additive: `(s, t)`, each `(batch, heads, nodes)`, for `log wᵢⱼ + LeakyReLU₀.₂(sᵢ + tⱼ)`.
        bias: As in `attention`; only with `dot`.
        backend: As in `attention`. By default the layer's, or else `"auto"`.

    Examples:
        >>> import torch, graphattn as ga
        >>> v, even = torch.tensor([1.0, 2.0, 6.0]).view(1, 1, 3, 1), torch.zeros(1, 1, 3)
        >>> ga.softmax_sum(ga.Graph.full(3), v, additive=(even, even)).flatten()
        tensor([3., 3., 3.])
    """
    scores: Dot | Additive
    if dot is not None and additive is None:
        _check_values(graph, v, q=dot[0], k=dot[1])
        scores = _dot(graph, v, *dot, bias)
    elif additive is not None and dot is None and bias is None:
        _check_values(graph, v)
        for name, term in zip(("the update term", "the sensor term"), additive, strict=True):
            check_features(name, term, ndim=3)
            check_alike(name, term, "v", v, axes=3)
        scores = Additive(*additive)
    else:
        raise InputError("give either dot=(q, k), with an optional bias, or additive=(s, t)")
    return _run(Call(graph, v, scores, dropout=graph.options.dropout), backend)


def weighted_sum(
    graph: Graph, v: Tensor, *, self_loops: bool = True, backend: str | None = None
) -> Tensor:
    """`Σⱼ wᵢⱼ vⱼ` over the edges into each node `i`; `w` is 1 on an unweighted graph.

    Args:
        graph: Who hears whom.
        v: `(batch, heads, nodes, head_dim)`, as is the result.
        self_loops: Whether an edge from a node to itself counts.
        backend: As in `attention`. By default the layer's, or else `"auto"`.

    Examples:
        >>> import torch, graphattn as ga
        >>> v = torch.tensor([1.0, 2.0, 6.0]).view(1, 1, 3, 1)
        >>> ga.weighted_sum(ga.Graph.full(3), v, self_loops=False).flatten()
        tensor([8., 7., 3.])
    """
    _check_values(graph, v)
    return _run(Call(graph, v, None, bool(self_loops)), backend)


def _run(call: Call, backend: str | None) -> Tensor:
    options = call.graph.options
    if options.record is not None:
        options.record.append(weighted_graph(call))
    return dispatch.run(call, options.backend if backend is None else backend)


def _check_values(graph: Graph, v: Tensor, **others: Tensor) -> None:
    if not isinstance(graph, Graph):
        raise InputError(
            f"graph must be a Graph, such as Graph.from_pattern(pattern, grid), "
            f"got {type(graph).__name__}"
        )
    for name, tensor in (*others.items(), ("v", v)):
        check_features(name, tensor)
        if tensor.shape[2] != graph.nodes:
            raise InputError(
                f"{name} has {tensor.shape[2]:,} tokens but {graph.describe()} has {graph.nodes:,}"
            )
    for name, tensor in graph.batch_tensors().items():
        check_device(name, tensor, "v", v)
        if any(tensor.shape[axis] != 1 and tensor.shape[axis] != v.shape[axis] for axis in (0, 1)):
            raise InputError(
                f"{name} is for (batch, heads) = {tuple(tensor.shape[:2])} "
                f"but v has {tuple(v.shape[:2])}"
            )


def _dot(graph: Graph, v: Tensor, q: Tensor, k: Tensor, bias: Bias | None) -> Dot:
    check_alike("k", k, "q", q, axes=4)
    check_alike("v", v, "q", q, axes=3)
    biases: Biases | None = None
    if bias is not None:
        if not isinstance(graph, TileGraph):
            raise InputError(f"only the graph of a pattern takes a bias, got {graph!r}")
        biases = graph.group_biases(bias, heads=q.shape[1])
        for table in biases:
            if table is not None:
                check_floating("bias", table)
                check_device("bias", table, "q", q)
    return Dot(q, k, biases)
