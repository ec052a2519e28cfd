"""Dynamic graph attention (Brody, Alon and Yahav 2022)."""

import torch
from torch import Tensor, nn

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.base import Operator
from graphattn.core.operators.primitives import softmax_sum


class GATv2(Operator):
    """`Σⱼ αᵢⱼ vⱼ` with `αᵢⱼ ∝ wᵢⱼ · exp(a·LeakyReLU₀.₂(qᵢ + kⱼ))`; `a` is per head."""

    relu = True

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__(heads, head_dim)
        self.a = nn.Parameter(torch.empty(heads, head_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.a, std=self.head_dim**-0.5)

    def forward(self, graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return softmax_sum(graph, v, additive=(q, k, self.a))
