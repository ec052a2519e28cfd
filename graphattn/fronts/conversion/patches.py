"""The grid of patches, from the images of a call and the convolution as it is now."""

from collections.abc import Sequence

from torch import nn

from graphattn.errors import InputError


def patch_convolution(embedding: nn.Module) -> nn.Conv2d:
    """The first convolution in `embedding`. Under an adapter, that is the one which it wraps."""
    for module in embedding.modules():
        if isinstance(module, nn.Conv2d):
            return module
    raise InputError(f"cannot convert a ViT with this {type(embedding).__name__}: it has no grid")


def patch_grid(embedding: nn.Module, pixels: Sequence[int]) -> tuple[int, ...]:
    conv = patch_convolution(embedding)
    padding = (0, 0) if isinstance(conv.padding, str) else conv.padding  # "valid"
    axes = zip(pixels, padding, conv.dilation, conv.kernel_size, conv.stride, strict=True)
    return tuple(
        [
            (size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1
            for size, pad, dilation, kernel, stride in axes
        ]
    )
