"""The Triton kernels as the operators `triton_tiles` and `triton_topk`."""

import torch
from torch import Tensor

from graphattn.backends import fused_ops
from graphattn.backends.call import Call
from graphattn.backends.triton import tiles, topk
from graphattn.backends.triton.launch import INTERPRETED


def run(call: Call, dtype: torch.dtype) -> Tensor:
    if INTERPRETED and dtype == torch.bfloat16:  # the interpreter multiplies its bits as integers
        dtype = torch.float32
    return fused_ops.run(call, "triton", dtype)


fused_ops.define(
    "triton",
    tiles=fused_ops.Kernel(tiles.forward, tiles.backward, tiles.new_notes, keeps_output=True),
    topk=fused_ops.Kernel(topk.forward, topk.backward, topk.new_notes, keeps_output=True),
)
