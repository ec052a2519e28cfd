"""Swapping PyG's layers in a model for the fused ones."""

import copy
from typing import Any, TypeVar

from torch import nn

from graphattn.fronts.pyg.attention import GATConv, GATv2Conv, TransformerConv
from graphattn.fronts.pyg.sums import GCNConv, GINConv

Model = TypeVar("Model", bound=nn.Module)

_FUSED = {
    kind: fused
    for fused in (GATConv, GATv2Conv, TransformerConv, GCNConv, GINConv)
    for kind in (fused, fused.__bases__[1])
}


def has_layers(model: nn.Module) -> bool:
    return any(type(module) in _FUSED for module in model.modules())


def swapped(model: Model) -> Model:
    """A copy of `model` with fused layers. A subclass of PyG's has its own code, and is left."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) in _FUSED:
            fused: Any = module
            fused.__class__ = _FUSED[type(module)]
            fused._set_jittable_templates()  # as when such a layer is made or unpickled
    return model
