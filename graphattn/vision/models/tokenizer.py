"""The convolutional tokenizer of Compact Transformers (Hassani et al. 2021)."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn


class Tokenizer(nn.Module):
    """Stages of convolution, ReLU and max-pool, on `(batch, height, width, channels)`."""

    def __init__(self, channels: Sequence[int], kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        self.convs = nn.ModuleList(
            nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
            for before, after in itertools.pairwise(channels)
        )
        self.reduction: int = (2 * stride) ** len(self.convs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.convs.parameters():
            nn.init.kaiming_normal_(weight)

    def grid(self, size: Sequence[int]) -> tuple[int, ...]:
        for _ in self.convs:
            size = [(side - self.kernel % 2) // self.stride // 2 + 1 for side in size]
        return tuple(size)

    def forward(self, x: Tensor) -> Tensor:
        # The strides of a permuted copy say channels-last even when there is only one channel.
        x = x.clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
        for conv in self.convs:
            x = F.relu(F.max_pool2d(conv(x), 3, 2, 1))  # the two commute; this order is cheaper
        return rearrange(x, "b c h w -> b h w c")
