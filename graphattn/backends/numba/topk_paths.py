"""The paths that the Top-k kernels serve."""

import torch

from graphattn.backends import pairs
from graphattn.backends.call import Call
from graphattn.backends.fused import new_features
from graphattn.backends.kernel import Kernel
from graphattn.backends.numba import topk
from graphattn.backends.table import Path, Table

KERNEL = Kernel(
    "cpu_topk",
    pairs.TopKInputs,
    forward=lambda i: topk.forward(*i[:5], pairs.TopKSettings(*i[5:])),
    backward=lambda i, d_out, kept, wanted: pairs.named(
        topk.backward(d_out, kept[0], *i[:5], pairs.TopKSettings(*i[5:])),
        *("q", "k", "v", "terms", "tables"),
    ),
    new_results=lambda i: [new_features(i.v), i.terms.new_empty(i.terms.shape)],
)


def _run(call: Call) -> torch.Tensor:
    return KERNEL(pairs.topk_inputs(call, torch.float32), call)


PATHS: Table = {("ranked", "softmax_sum", "additive"): Path(_run, pairs.topk_refusal)}
