"""Finding the parts of any image classifier: ours, timm's, transformers' or a user's."""

from typing import Any

from torch import nn

from graphattn.errors import InputError

WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def head_of(model: Any) -> nn.Module:
    """What makes the logits: `get_classifier()`, or else the last linear layer or convolution."""
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    if isinstance(head, nn.Module | tuple):  # a distilled model has two
        return nn.ModuleList(head) if isinstance(head, tuple) else head
    layers = [module for module in model.modules() if isinstance(module, WEIGHTED)]
    if not layers:
        raise InputError(f"this {type(model).__name__} has no linear layer or convolution")
    return layers[-1]


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that mix many inputs into many outputs, but for the head's."""
    weights: list[Any] = [
        module.in_proj_weight if isinstance(module, nn.MultiheadAttention) else module.weight
        for module in model.modules()
        if isinstance(module, (*WEIGHTED, nn.MultiheadAttention))
        and getattr(module, "groups", 1) == 1
    ]
    stored = (weight for weight in weights if isinstance(weight, nn.Parameter))
    matrices = {weight for weight in stored if 1 < len(weight) < weight.numel()}
    return matrices - set(head_of(model).parameters()) if matrices else matrices
