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
        if not (graph.causal and self.hides_future):
            return weighted_sum(graph, v, normalise=True)
        into = graph.degrees(v.device, wide(v.dtype))[0][..., None]
        return (weighted_sum(graph, widened(v)) / into.masked_fill(into == 0, 1)).to(v.dtype)
