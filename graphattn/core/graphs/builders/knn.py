"""The builder of Vision GNN's nearest-neighbour graph."""

from collections.abc import Sequence

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.nearest import Nearest
from graphattn.core.forms.picking import check_amount
from graphattn.core.forms.search import Search
from graphattn.core.graphs.builders.arguments import check_scores
from graphattn.core.graphs.graph import Graph
from graphattn.core.tensors.caching import Plans
from graphattn.core.tensors.heads import with_heads
from graphattn.core.tensors.precision import widened
from graphattn.errors import check_count


class KNN(nn.Module):
    """Vision GNN's graph: each node hears the `k` most similar nodes, itself among them.

    Similarity is the cosine between the features with the heads joined, so all heads share one
    graph for each sample. In a layer the features are the layer's input. For distances in space,
    see `Graph.from_points`.

    Args:
        k: A count (int) or a share of the nodes (float). On a tie the lower index wins.
        dilation: Take every `dilation`-th of the `k·dilation` nearest.

    Examples:
        >>> x = torch.randn(1, 3, 20, 8)
        >>> KNN(4)(x, x, (4, 5)).to_dense().sum(-1).unique()
        tensor([4.])
    """

    reads = "input"
    reads_grid = False
    lays = None

    def __init__(self, k: int | float = 9, *, dilation: int = 1) -> None:
        super().__init__()
        self.k, self.dilation = check_amount(k), check_count("dilation", dilation)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        grid: Sequence[int] | None = None,
        sensor_grid: Sequence[int] | None = None,
    ) -> Graph:
        sides = check_scores(q, k, grid, sensor_grid)
        same = k is q and not sides["apart"]
        points = _directions(q), None if same else _directions(with_heads(k, q.shape[1]))
        search = Search(self.k, self.dilation, euclidean=False)
        return Graph(Blocks(**sides, source=Nearest(*points, search, Plans())))

    def extra_repr(self) -> str:
        return f"{self.k}, dilation={self.dilation}"


def _directions(x: Tensor) -> Tensor:
    """`(batch, nodes, heads·dim)` unit vectors. A NaN would leave every node without neighbours."""
    joined = widened(rearrange(x.detach(), "b h n d -> b n (h d)"))
    return F.normalize(joined, dim=-1).nan_to_num_(0)
