"""The CPU kernels as the operators `cpu_tiles` and `cpu_topk`."""

import torch
from torch import Tensor

from graphattn.backends import fused_ops
from graphattn.backends.call import Call
from graphattn.backends.numba import tiles, topk


def run(call: Call) -> Tensor:
    return fused_ops.run(call, "cpu", torch.float32)


fused_ops.define(
    "cpu",
    tiles=fused_ops.Kernel(
        forward=lambda *inputs: [tiles.forward(*inputs)],
        backward=tiles.backward,
        new_notes=lambda v: [],
        keeps_output=False,
    ),
    topk=fused_ops.Kernel(
        forward=topk.forward,
        backward=topk.backward,
        new_notes=lambda v: [v.new_empty(*v.shape[:2], 2, v.shape[2])],
        keeps_output=False,
    ),
)
