"""What a layer expects of an operator."""

from torch import Tensor, nn

from graphattn.graphs.graph import Graph


class Operator(nn.Module):
    """The base of operators. `forward` calls `softmax_sum` or `weighted_sum` on the graph.

    The graph brings the layer's back end, padding mask and dropout with it, so an operator does
    not handle those.

    Attributes:
        reads_qk: Set it to False if the operator ignores `q` and `k`; the layer then makes no
            projections for them unless its builder needs some.
        relu: Whether the layer applies ReLU after its output projection.

    Examples:
        >>> import graphattn as ga
        >>> class Sharp(ga.Operator):
        ...     def forward(self, graph, q, k, v):
        ...         return ga.softmax_sum(graph, v, dot=(4 * q, k))
        >>> layer = ga.GraphAttention(32, heads=2, graph="octagon", op=Sharp(2, 16))
    """

    reads_qk = True
    relu = False

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim

    def forward(self, graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """What each node receives. All tensors are `(batch, heads, nodes, head_dim)`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(graph, q, k, v)")
