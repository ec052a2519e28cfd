"""The paths that the Top-k kernels serve."""

from torch import Tensor

from graphattn.core.backends import ranked
from graphattn.core.backends.call import Call
from graphattn.core.backends.kernel import Kernel
from graphattn.core.backends.numba import topk
from graphattn.core.backends.numba.job import whole_vectors
from graphattn.core.backends.numba.operands import common_inputs, new_output


def _new_results(inputs: topk.Inputs) -> list[Tensor]:
    q, planes = inputs.ranking_q, (inputs.batch, inputs.heads)
    found = q.new_empty(*planes, 4, whole_vectors(q.shape[2]))
    if inputs.v is None:
        return [q.new_empty(*planes, q.shape[2] + inputs.ranking_k.shape[2]), found]
    return [new_output(inputs, q.shape[2]), found]


KERNEL = Kernel("cpu_topk", topk.Inputs, topk.forward, topk.backward, _new_results)


def run(call: Call) -> Tensor:
    q, k = (x.float() for x in ranked.features(call))
    fields = {**common_inputs(call), **ranked.graph_inputs(call)}
    return KERNEL(topk.Inputs(**fields, ranking_q=q, ranking_k=k), call)
