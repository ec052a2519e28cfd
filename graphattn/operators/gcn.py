"""Graph convolution (Kipf and Welling 2017)."""

from torch import Tensor

from graphattn.graphs.graph import Graph
from graphattn.graphs.numerics import widened
from graphattn.operators.base import Operator
from graphattn.operators.primitives import weighted_sum


class GCN(Operator):
    """`Σⱼ wᵢⱼ vⱼ / √(Σₖ wᵢₖ · Σₖ wₖⱼ)`."""

    reads_qk = False
    relu = True

    def forward(self, graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        graph = graph.evaluated()
        into, out_of = (
            degree.masked_fill(degree == 0, 1).to(widened(v).dtype).rsqrt()[..., None]
            for degree in graph.degrees(v.device)
        )
        return (into * weighted_sum(graph, out_of * v)).to(v.dtype)
