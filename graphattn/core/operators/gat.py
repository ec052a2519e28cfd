"""Graph attention (Veličković et al. 2018), as GHA-ViT's Eq. 9–10 use it."""

import torch
from torch import Tensor, nn

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.base import Operator
from graphattn.core.operators.primitives import softmax_sum
from graphattn.core.tensors.precision import no_autocast, widened


class GAT(Operator):
    """`Σⱼ αᵢⱼ vⱼ` with `αᵢⱼ ∝ wᵢⱼ · exp(LeakyReLU₀.₂(a·vᵢ + b·vⱼ))`; `a` and `b` are per head."""

    reads_qk = False
    takes_own = True
    relu = True

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__(heads, head_dim)
        self.a = nn.Parameter(torch.empty(heads, head_dim))
        self.b = nn.Parameter(torch.empty(heads, head_dim))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for vector in (self.a, self.b):
            vector.normal_().mul_(self.head_dim**-0.5)

    def forward(
        self, graph: Graph, q: Tensor, k: Tensor, v: Tensor, own: Tensor | None = None
    ) -> Tensor:
        terms = self._terms(v)
        update_terms = terms if own is None else self._terms(own)
        return softmax_sum(
            graph, v, additive=(update_terms[:, : self.heads], terms[:, self.heads :])
        )

    def _terms(self, v: Tensor) -> Tensor:
        """`(batch, 2·heads, nodes)`: each head's `a·v`, and then each head's `b·v`."""
        with no_autocast(v.device):
            # One product for all heads, on the layout that a layer's v has in memory.
            joined = widened(v).transpose(1, 2).flatten(2)
            vectors = torch.stack([self.a, self.b]).to(joined.dtype)
            own_head = torch.eye(self.heads, dtype=joined.dtype, device=v.device)
            matrix = (vectors[:, :, None, :] * own_head[:, :, None]).flatten(2).flatten(0, 1)
            return nn.functional.linear(joined, matrix).transpose(1, 2)
