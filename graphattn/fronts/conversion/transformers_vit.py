"""Converting transformers' ViTs, through its interface for attention functions."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from graphattn.errors import InputError
from graphattn.fronts.conversion.diversion import Diversion

NAME = "graphattn"
MODEL_TYPES = (
    *("vit", "deit", "vit_msn", "dinov2", "dinov2_with_registers", "dinov3_vit", "ijepa"),
    *("clip_vision_model", "siglip_vision_model"),
)


class _Function:
    """A layer holds its own, so that unpickling the model imports this module and registers it."""

    def __init__(self, diversion: Diversion) -> None:
        self.diversion = diversion

    def describe(self) -> str:
        return f"graph={self.diversion.builder!r}"

    @staticmethod
    def attend(
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Any,
        dropout: float = 0.0,
        scaling: float | None = None,
        output_attentions: bool | None = None,
        **about_the_model: Any,
    ) -> tuple[Tensor, Tensor | None]:
        diversion, mask, weights = module.graphattn.diversion, attention_mask, None
        if isinstance(mask, Tensor) and mask.ndim == 2:  # flash attention's form
            mask = mask[:, None, None].bool()
        if output_attentions or diversion.tracker.weights_wanted():
            weights = diversion.weights(q, k, mask, scaling)
        return diversion.attend(q, k, v, mask, dropout, scale=scaling).transpose(1, 2), weights


AttentionInterface.register(NAME, _Function.attend)


def is_vit(module: nn.Module) -> bool:
    typed = getattr(getattr(module, "config", None), "model_type", None) in MODEL_TYPES
    return typed and any(isinstance(part, nn.Conv2d) for part in module.modules())


def attention_layers(vit: nn.Module) -> list[nn.Module]:
    layers = [
        module
        for module in vit.modules()
        if type(module).__name__.endswith("Attention") and hasattr(module, "config")
    ]
    if not layers:
        raise InputError(f"cannot convert a {type(vit).__name__}: it has no attention layers")
    return layers


def patch_projection(vit: nn.Module) -> nn.Module:
    return next(module for module in vit.modules() if isinstance(module, nn.Conv2d))


def divert(layer: Any, diversion: Diversion) -> None:
    # Only the layer's own config names us. The model's still makes masks for its usual function,
    # where under an unknown name it would drop them, and the other layers go on as they were.
    layer.config = copy.copy(layer.config)
    layer.config._attn_implementation = NAME
    layer.graphattn = _Function(diversion)
    layer.extra_repr = layer.graphattn.describe
