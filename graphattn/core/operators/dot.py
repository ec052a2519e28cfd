"""Scaled dot-product attention."""

from torch import Tensor

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.arguments import Bias
from graphattn.core.operators.base import Operator
from graphattn.core.operators.primitives import softmax_sum


class Dot(Operator):
    """`Σⱼ softmaxⱼ(qᵢ·kⱼ/√d + bias + log wᵢⱼ) vⱼ`, without the weights that Top-k gives."""

    reads_weights = False
    takes_bias = True

    def forward(
        self, graph: Graph, q: Tensor, k: Tensor, v: Tensor, bias: Bias | None = None
    ) -> Tensor:
        return softmax_sum(graph, v, dot=(q, k), bias=bias)
