"""Converting timm's ViTs. The grid reaches each layer in the argument `attn_mask`.

So it belongs to one call, whatever threads, copies or checkpoints lie between.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from timm.layers import Attention, AttentionRope
from timm.models import checkpoint
from timm.models.eva import Eva, EvaAttention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from graphattn.errors import InputError
from graphattn.fronts.conversion.diversion import Diversion, Grid, describe
from graphattn.fronts.conversion.extending import extend, original_class
from graphattn.fronts.conversion.patches import patch_convolution, patch_grid

_LAYERS = (Attention, AttentionRope, EvaAttention)


class _MaskAndGrid:
    """timm hands it to SDPA as the mask, and torch then hands that call to it."""

    def __init__(
        self,
        mask: Tensor | None,
        grid: Grid,
        checkpointed: bool = False,
        diversion: Diversion | None = None,
    ) -> None:
        self.mask, self.grid = mask, grid
        self.checkpointed, self.diversion, self.taken = checkpointed, diversion, False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.scaled_dot_product_attention:
            return NotImplemented
        named = dict(kwargs)
        own = named["attn_mask"]
        named["attn_mask"], own.taken = own.mask, True
        if own.diversion is None:
            return func(*args, **named)
        return own.diversion.attend(*args, **named, grid=own.grid)


def _vit_methods(root: Any) -> dict[str, Callable[..., Any]]:
    def with_grid(method: Callable[..., Any]) -> Callable[..., Any]:
        place = list(inspect.signature(method).parameters).index("attn_mask") - 2

        @functools.wraps(method)
        def call(vit: Any, x: Tensor, *args: Any, **named: Any) -> Any:
            # With a mask, a VisionTransformer leaves out its checkpoints, so its blocks take them.
            checkpointed = root is VisionTransformer and vit.grad_checkpointing
            mask = args[place] if place < len(args) else named.get("attn_mask")
            own = _MaskAndGrid(mask, _grid(vit.patch_embed, x), checkpointed)
            if place < len(args):
                return method(vit, x, *args[:place], own, *args[place + 1 :], **named)
            return method(vit, x, *args, **named | {"attn_mask": own})

        return call

    names = ("forward_features", "forward_intermediates")
    return {name: with_grid(getattr(root, name)) for name in names}


def _grid(embedding: Any, images: Tensor) -> tuple[int, ...]:
    pixels = images.shape[2], images.shape[3]
    if hasattr(embedding, "backbone") or getattr(embedding, "dynamic_img_pad", False):
        return tuple(embedding.dynamic_feat_size(pixels))
    return patch_grid(embedding, pixels)


def _block_methods(root: Any) -> dict[str, Callable[..., Any]]:
    def call(block: Any, *args: Any, **named: Any) -> Any:
        own = named.get("attn_mask")
        if isinstance(own, _MaskAndGrid) and own.checkpointed:
            return checkpoint(functools.partial(root.__call__, block, **named), *args)
        return root.__call__(block, *args, **named)

    return {"__call__": call}


def _layer_methods(root: Any) -> dict[str, Callable[..., Any]]:
    def call(layer: Any, *args: Any, attn_mask: Any = None, **named: Any) -> Any:
        given = attn_mask if isinstance(attn_mask, _MaskAndGrid) else _MaskAndGrid(attn_mask, None)
        diversion = getattr(layer, "graphattn", None)
        if diversion is None:
            return root.__call__(layer, *args, attn_mask=given.mask, **named)
        if not layer.fused_attn:
            raise InputError("a converted timm layer needs fused_attn = True to run on its graph")
        own = _MaskAndGrid(given.mask, given.grid, diversion=diversion)
        out = root.__call__(layer, *args, attn_mask=own, **named)
        if not own.taken:
            raise InputError(
                "a converted timm layer must pass its attn_mask to scaled_dot_product_attention"
            )
        return out

    return {"__call__": call, "extra_repr": describe}


def is_vit(module: nn.Module) -> bool:
    return isinstance(module, VisionTransformer | Eva)


def embedding(vit: Any) -> nn.Module:
    module: nn.Module = vit.patch_embed
    return module


def attention_layers(vit: Any) -> list[list[nn.Module]]:
    """Those of each block. peft may hold several copies of one."""
    name = type(vit).__name__
    if "attn_mask" not in inspect.signature(Eva.forward_features).parameters:
        raise InputError("converting a timm model needs timm 1.0.26 or newer: pip install -U timm")
    patch_convolution(vit.patch_embed)
    if getattr(vit.patch_drop, "prob", 0):
        raise InputError(
            f"cannot convert a {name} that drops patches, as the rest form no grid; "
            "create it with patch_drop_rate=0"
        )
    found = []
    for block in vit.blocks:
        layer = getattr(block, "attn", block)
        found.append([each for each in block.modules() if original_class(each) in _LAYERS])
        if not hasattr(layer, "fused_attn") or layer is block or not found[-1]:
            raise InputError(f"cannot convert a {name} built from {type(layer).__name__}")
    return found


def divert(model: nn.Module, vit: Any, diversions: dict[int, Diversion]) -> None:
    extend(vit, Eva if isinstance(vit, Eva) else VisionTransformer, _vit_methods)
    for number, (block, layers) in enumerate(zip(vit.blocks, attention_layers(vit), strict=True)):
        extend(block, original_class(block), _block_methods)
        for layer in layers:
            extend(layer, original_class(layer), _layer_methods)
            if number in diversions:
                vars(layer).update(graphattn=diversions[number], fused_attn=True)
