"""Graph isomorphism network (Xu et al. 2019)."""

import torch
from torch import Tensor, nn

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.base import Operator
from graphattn.core.operators.primitives import weighted_sum
from graphattn.core.tensors.precision import widened


class GIN(Operator):
    """`MLP((1 + ε) vᵢ + Σⱼ≠ᵢ wᵢⱼ vⱼ / n)`; `n` counts a node's candidates on Top-k, else is 1."""

    reads_qk = False
    takes_own = True
    attends = False
    relu = True

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__(heads, head_dim)
        self.eps = nn.Parameter(torch.zeros(1))
        self.mlp = nn.Sequential(
            nn.Linear(head_dim, head_dim), nn.ReLU(), nn.Linear(head_dim, head_dim)
        )

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.eps)

    def forward(
        self, graph: Graph, q: Tensor, k: Tensor, v: Tensor, own: Tensor | None = None
    ) -> Tensor:
        others = weighted_sum(graph, widened(v), self_loops=False) / graph.candidates
        out: Tensor = self.mlp(((1 + self.eps) * (v if own is None else own) + others).to(v.dtype))
        return out
