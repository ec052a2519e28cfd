"""Whether two modules compute the same, given the same weights."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphattn.fronts.conversion.convert import original_class
from graphattn.vision.models.parts import output_for

# Attributes that say how a module is trained or run, or that only describe it.
_IMMATERIAL = {
    *("training", "inplace", "grad_checkpointing", "gradient_checkpointing", "fused_attn"),
    *("backend", "bias_kind", "pretrained_cfg", "default_cfg", "feature_info", "name_or_path"),
    *("num_classes", "num_labels", "in_chans", "classes", "preprocessing", "read_image"),
    *("config", "graphattn"),  # the stock model is built from the one, and converted as the other
}
_LIBRARIES = ("torch.", "timm.", "transformers.")
TOLERANCE = 5e-3  # of the logits' length, which leaves room for another device


def same_structure(module: nn.Module, stock: nn.Module) -> bool:
    """Whether `module` has the classes, settings and constants of `stock`, in eval mode."""
    kind = original_class(module)
    if vars(kind).get("computes_as", kind) is not original_class(stock) or _is_hooked(module):
        return False
    # Stock code reads no attribute that it did not set, unless that hides one of the class.
    names = {*vars(stock), *(name for name in vars(module) if hasattr(kind, name))} - _IMMATERIAL
    names = {name for name in names if not name.startswith("_") and "drop" not in name}
    names |= stock._non_persistent_buffers_set
    return (
        all(_same(getattr(module, name, None), getattr(stock, name, None)) for name in names)
        and _shapes(module) == _shapes(stock)
        and _same(_children(module), _children(stock))
    )


def _is_inert(module: nn.Module) -> bool:
    """Dropout in all its forms does nothing in eval mode, and may be `Identity` or absent."""
    kind = type(module)
    named = kind is nn.Identity or "Drop" in kind.__name__
    edited = "forward" in vars(module) or _is_hooked(module)
    return named and kind.__module__.startswith(_LIBRARIES) and not edited


def _is_hooked(module: nn.Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(
        not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
    )


def _shapes(module: nn.Module) -> dict[str, Any]:
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {name: tensor.shape for name, tensor in tensors}


def _children(module: nn.Module) -> Any:
    parts = module._modules.items()
    children = {name: part for name, part in parts if part is not None and not _is_inert(part)}
    return [*children.items()] if isinstance(module, nn.Sequential | nn.ModuleList) else children


def _same(own: Any, stock: Any) -> bool:
    if isinstance(stock, nn.Module):
        return isinstance(own, nn.Module) and same_structure(own, stock)
    if isinstance(stock, Tensor | np.ndarray):
        if not isinstance(own, Tensor | np.ndarray) or own.shape != stock.shape:
            return False
        own = torch.as_tensor(own).cpu()
        return bool(own.allclose(torch.as_tensor(stock).to(own)))
    if isinstance(stock, Mapping):
        keyed = isinstance(own, Mapping) and own.keys() == stock.keys()
        return keyed and all(_same(own[key], stock[key]) for key in stock)
    if isinstance(stock, list | tuple):
        return (
            isinstance(own, list | tuple) and len(own) == len(stock) and all(map(_same, own, stock))
        )
    if isinstance(stock, functools.partial) and isinstance(own, functools.partial):
        return _same(*([each.func, each.args, each.keywords] for each in (own, stock)))
    return bool(getattr(own, "__code__", own) == getattr(stock, "__code__", stock))


@torch.no_grad()
def fingerprint(model: nn.Module, image_shape: tuple[int, ...]) -> dict[str, Any]:
    """What tells an edited module from the one that a checkpoint holds, as JSON holds it.

    The layers show what was declared, and the logits of a fixed image an edit within `forward`.
    """
    layers = {
        name: type(part).__name__ + (f"({part.extra_repr()})" if _is_torchs(part) else "")
        for name, part in model.named_modules()
    }
    image = np.random.RandomState(0).standard_normal((1, *image_shape)).astype(np.float32)
    return {"layers": layers, "logits": output_for(model, torch.from_numpy(image))[0].tolist()}


def _is_torchs(module: nn.Module) -> bool:
    """Its layers have long described themselves in the same words."""
    return type(module).__module__.startswith("torch.nn.modules.")


def difference(now: Mapping[str, Any], then: Mapping[str, Any]) -> str | None:
    """How two fingerprints differ, if they do."""
    for name in {**then["layers"], **now["layers"]}:
        if (before := then["layers"].get(name)) != (after := now["layers"].get(name)):
            where = name.removeprefix("net").lstrip(".") or "the module"
            return f"{where} was {before or 'absent'} and is {after or 'absent'}"
    before, after = np.array(then["logits"]), np.array(now["logits"])
    allowed = TOLERANCE * np.linalg.norm(before)
    if before.shape != after.shape or np.linalg.norm(after - before) > allowed:
        return "with the same weights it computes other logits"
    return None
