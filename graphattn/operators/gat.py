"""Graph attention (Veličković et al. 2018), as GHA-ViT's Eq. 9–10 use it."""

import torch
from torch import Tensor, nn

from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import no_autocast, widened
from graphattn.operators.base import Operator
from graphattn.operators.primitives import softmax_sum


class GAT(Operator):
    """`Σⱼ αᵢⱼ vⱼ` with `αᵢⱼ ∝ wᵢⱼ · exp(LeakyReLU₀.₂(a·vᵢ + b·vⱼ))`; `a` and `b` are per head."""

    reads_qk = False
    relu = True

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__(heads, head_dim)
        self.a = nn.Parameter(torch.randn(heads, head_dim) * head_dim**-0.5)
        self.b = nn.Parameter(torch.randn(heads, head_dim) * head_dim**-0.5)

    def forward(self, graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with no_autocast(v.device):
            # One product for all heads, on the layout that a layer's v has in memory.
            joined = widened(v).transpose(1, 2).flatten(2)
            vectors = torch.stack([self.a, self.b]).to(joined.dtype)
            own_head = torch.eye(self.heads, dtype=joined.dtype, device=v.device)
            matrix = (vectors[:, :, None, :] * own_head[:, :, None]).flatten(2).flatten(0, 1)
            terms = nn.functional.linear(joined, matrix).transpose(1, 2)
        return softmax_sum(graph, v, additive=(terms[:, : self.heads], terms[:, self.heads :]))
