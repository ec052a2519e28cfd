"""Finding the parts of any image classifier: ours, timm's, transformers' or a user's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def logits_of(output: Any) -> Tensor:
    """transformers' models return an object that holds them."""
    logits: Tensor = getattr(output, "logits", output)
    return logits


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Leave every part in the mode that it was in."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def output_for(model: nn.Module, images: Tensor) -> Any:
    """What `model` returns in eval mode. It is left as it was, and so is the generator."""
    like = next((p for p in model.parameters() if p.is_floating_point()), images)
    with modes_kept(model), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return logits_of(model.eval()(images.to(like.device, like.dtype)))


def head_of(model: nn.Module, image_shape: Sequence[int]) -> nn.Module | None:
    """What makes the logits: `get_classifier()`, or else the layers that they come from."""
    declared = getattr(model, "get_classifier", lambda: None)()
    layers = [declared] if isinstance(declared, nn.Module) else declared  # DeiT has two
    layers = layers or _last_layers(model, torch.zeros(1, *image_shape))
    return None if not layers else layers[0] if len(layers) == 1 else nn.ModuleList(layers)


@torch.enable_grad()
def _last_layers(model: nn.Module, images: Tensor) -> list[nn.Module]:
    """Cut the graph after every layer. The logits then depend only on the outputs of the last."""
    outputs: dict[Tensor, Any] = {}

    def cut(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        outputs[leaf := output.detach().requires_grad_()] = layer
        return leaf.clone()  # the next step may work in place

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, WEIGHTED):
                hooks.enter_context(module.register_forward_hook(cut))
        logits = output_for(model, images)
    if not (outputs and isinstance(logits, Tensor) and logits.requires_grad):
        return []
    sources = [*outputs, *(p for p in model.parameters() if p.requires_grad and p.ndim > 1)]
    gradients = torch.autograd.grad(logits.sum(), sources, allow_unused=True)
    last = [outputs.get(s) for s, g in zip(sources, gradients, strict=True) if g is not None]
    # A bare matrix after them, or another width, shows that something else makes the logits.
    whole = all(layer is not None and len(layer.weight) == logits.shape[-1] for layer in last)
    return [*dict.fromkeys(layer for layer in last if layer is not None)] if whole else []


def hidden_matrices(model: nn.Module, head: nn.Module | None) -> set[nn.Parameter]:
    """The weights that mix many inputs into many outputs, but for the head's."""
    weights: list[Any] = [
        module.in_proj_weight if isinstance(module, nn.MultiheadAttention) else module.weight
        for module in model.modules()
        if isinstance(module, (*WEIGHTED, nn.MultiheadAttention))
        and getattr(module, "groups", 1) == 1
    ]
    stored = (weight for weight in weights if isinstance(weight, nn.Parameter))
    matrices = {weight for weight in stored if 1 < len(weight) < weight.numel()}
    return matrices if head is None else matrices - set(head.parameters())


def resting_parts(model: nn.Module) -> list[nn.Module]:
    """The parts in `eval()` that are frozen, or that a backward pass has just left out.

    So is a batch norm that alone is in `eval()`.
    """
    resting = []
    for parent in model.modules():
        for part in parent.children():
            learns = [parameter.requires_grad for parameter in part.parameters()]
            left_out = learns and all(parameter.grad is None for parameter in part.parameters())
            alone = parent.training and (left_out or getattr(part, "track_running_stats", False))
            if not part.training and (alone or (learns and not any(learns))):
                resting.append(part)
    return resting
