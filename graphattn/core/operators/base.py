"""What a layer expects of an operator."""

from torch import Tensor, nn

from graphattn.core.graphs.graph import Graph


class Operator(nn.Module):
    """The base of operators. `forward` passes messages with the primitives or with `attention`.

    The layer's back end, padding mask, dropout and edge features reach every one of those calls,
    on whatever graph, so an operator does not handle them. It declares the rest as attributes.

    Args:
        heads: The number of heads.
        head_dim: The width of each.

    Attributes:
        reads_qk: Set it to False if the operator ignores `q` and `k`; the layer then makes no
            projections for them unless its builder needs some.
        reads_weights: Set it to False if it ignores the weights that Top-k gives its edges, as
            the score `dot` does; a layer then refuses a calibration.
        takes_bias: Whether `forward` takes the layer's position bias, as the argument `bias`, to
            hand on to `softmax_sum`: tables, or on large full attention a function.
        takes_own: Whether `forward` takes the update nodes' own values, as the argument `own`,
            when the layer has a `context`. Otherwise they are `v`.
        attends: Set it to False if it has no attention, so that a layer with dropout is refused
            when it is made and not at its first training step.
        relu: Whether the layer applies ReLU after its output projection.

    Examples:
        >>> import graphattn as ga
        >>> class Sharp(ga.Operator):
        ...     def forward(self, graph, q, k, v):
        ...         return ga.attention(q, k, v, graph, scale=1.0)
        >>> layer = ga.GraphAttention(32, heads=2, graph="octagon", op=Sharp(2, 16))
    """

    reads_qk = True
    reads_weights = True
    takes_bias = False
    takes_own = False
    attends = True
    relu = False

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim

    def forward(self, graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """What each update node receives, `(batch, heads, updates, head_dim)`.

        Args:
            graph: The graph of this call.
            q: The queries, `(batch, heads, updates, head_dim)`.
            k: The keys, `(batch, heads, sensors, head_dim)`.
            v: The values, shaped as `k`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(graph, q, k, v)")
