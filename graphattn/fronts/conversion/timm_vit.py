"""Converting timm's ViTs. Their own code runs, but for its one call of ordinary attention."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, AttentionRope
from timm.models.eva import Eva, EvaAttention
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.overrides import TorchFunctionMode

from graphattn.errors import InputError
from graphattn.fronts.conversion.diversion import Diversion


class _Interception(TorchFunctionMode):
    def __init__(self, diversion: Diversion) -> None:
        super().__init__()
        self.diversion, self.taken = diversion, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            func, self.taken = self.diversion.attend, True
        return func(*args, **(kwargs or {}))


class _Diverted(nn.Module):
    diversion: Diversion

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Interception(self.diversion) as interception:
            out = super().forward(*args, **kwargs)
        # torch.compile follows the interception, but cannot read its attributes afterwards.
        if not (self.fused_attn if torch.compiler.is_compiling() else interception.taken):
            raise InputError("a converted timm layer needs fused_attn = True to run on its graph")
        return out

    def extra_repr(self) -> str:
        return f"graph={self.diversion.builder!r}"


class AttentionOnGraph(_Diverted, Attention):  # type: ignore[misc]
    pass


class AttentionRopeOnGraph(_Diverted, AttentionRope):  # type: ignore[misc]
    pass


class EvaAttentionOnGraph(_Diverted, EvaAttention):  # type: ignore[misc]
    pass


_DIVERTED: dict[type, type] = {
    known: diverted
    for diverted in (AttentionOnGraph, AttentionRopeOnGraph, EvaAttentionOnGraph)
    for known in (diverted, diverted.__bases__[1])
}


def is_vit(module: nn.Module) -> bool:
    return isinstance(module, VisionTransformer | Eva)


def attention_layers(vit: Any) -> list[nn.Module]:
    name = type(vit).__name__
    if getattr(vit.patch_drop, "prob", 0):
        raise InputError(
            f"cannot convert a {name} that drops patches, as the rest form no grid; "
            "create it with patch_drop_rate=0"
        )
    for block in vit.blocks:
        if type(layer := getattr(block, "attn", block)) not in _DIVERTED:
            raise InputError(f"cannot convert a {name} built from {type(layer).__name__}")
    return [block.attn for block in vit.blocks]


def patch_projection(vit: Any) -> nn.Module:
    if not isinstance(projection := getattr(vit.patch_embed, "proj", None), nn.Conv2d):
        kind = type(vit.patch_embed).__name__
        raise InputError(f"cannot convert a {type(vit).__name__} with this {kind}: it has no grid")
    return projection


def divert(layer: Any, diversion: Diversion) -> None:
    layer.__class__, layer.diversion, layer.fused_attn = _DIVERTED[type(layer)], diversion, True
