"""How large a model is and how much it computes."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from graphattn.core.layers.attention import GraphAttention


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_macs(model: nn.Module, image_shape: Sequence[int]) -> int:
    """The multiply-adds of the matrix products and convolutions for one `(channels, h, w)` image.

    Attention is included as it is run: whole kernels for a pattern, all pairs for Top-k.
    """
    from torch.utils.flop_counter import FlopCounterMode  # slow to import: it loads Triton

    shell = copy.deepcopy(model).to("meta").eval().requires_grad_(False)  # as torch 2.4 needs
    for module in shell.modules():
        if isinstance(module, GraphAttention):
            module.backend = "torch"
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        shell(torch.empty(1, *image_shape, device="meta"))
    return int(counter.get_total_flops()) // 2
