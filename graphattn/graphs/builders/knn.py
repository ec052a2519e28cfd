"""The builder of Vision GNN's nearest-neighbour graph."""

from collections.abc import Sequence

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.errors import check_count
from graphattn.graphs.builders.arguments import check_amount, check_scores
from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import widened
from graphattn.graphs.topk import TopKGraph


class KNN(nn.Module):
    """Vision GNN's graph: each node hears its `k` nearest nodes, itself among them.

    Distance is between L2-normalised features with the heads joined, so all heads share one graph
    for each sample. In a layer the features are the layer's input.

    Args:
        k: A count (int) or a share of the nodes (float). On a tie the lower index wins.
        dilation: Take every `dilation`-th of the `k·dilation` nearest.

    Examples:
        >>> x = torch.randn(1, 3, 20, 8)
        >>> KNN(4)(x, x, (4, 5)).to_dense().sum(-1).unique()
        tensor([4.])
    """

    reads = "input"

    def __init__(self, k: int | float = 9, *, dilation: int = 1) -> None:
        super().__init__()
        self.k, self.dilation = check_amount(k), check_count("dilation", dilation)

    def forward(self, q: Tensor, k: Tensor, grid: Sequence[int] | None = None) -> Graph:
        _, leaders = check_scores(q, k, grid)
        q, k = (
            F.normalize(widened(rearrange(x.detach(), "b h n d -> b 1 n (h d)")), dim=-1)
            for x in (q, k)
        )
        return TopKGraph(
            nodes=q.shape[2],
            nearest=True,
            q=q,
            k=k,
            amount=self.k,
            symmetrize="none",
            self_loops=False,
            binary=True,
            global_tokens=leaders,
            dilation=self.dilation,
        )

    def extra_repr(self) -> str:
        return f"{self.k}, dilation={self.dilation}"
