"""Graph convolution (Kipf and Welling 2017)."""

from torch import Tensor

from graphattn.core.graphs.graph import Graph
from graphattn.core.operators.base import Operator
from graphattn.core.operators.primitives import weighted_sum
from graphattn.core.tensors.precision import wide, widened


class GCN(Operator):
    """`Σⱼ wᵢⱼ vⱼ / √(Σₖ wᵢₖ · Σₖ wₖⱼ)`.

    On a causal graph it is `Σⱼ wᵢⱼ vⱼ / Σₖ wᵢₖ`, since who else hears `j` lies in the future.
    """

    reads_qk = False
    attends = False
    relu = True
    hides_future = True

    def forward(self, graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        into, out_of = (
            degree.masked_fill(degree == 0, 1).rsqrt()[..., None]
            for degree in graph.degrees(v.device, wide(v.dtype))
        )
        if graph.causal and self.hides_future:
            return (into.square() * weighted_sum(graph, widened(v))).to(v.dtype)
        return (into * weighted_sum(graph, out_of * v)).to(v.dtype)
