"""Running a pretrained ViT's attention on a graph."""

import copy
import sys
from collections.abc import Iterable, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from graphattn.core.backends.dispatch import check_backend
from graphattn.core.graphs.builders import GraphLike, Tiled, as_builder
from graphattn.errors import InputError
from graphattn.fronts.conversion.diversion import Diversion
from graphattn.fronts.conversion.grid import GridTracker

Model = TypeVar("Model", bound=nn.Module)

SUPPORTED = (
    "timm's VisionTransformer and Eva, and transformers' ViT, DeiT, ViT-MSN, DINOv2, DINOv3, "
    "I-JEPA, CLIP and SigLIP"
)


def convert(
    model: Model,
    graph: GraphLike | Sequence[GraphLike] = "routed",
    layers: int | slice | Iterable[int] | None = None,
    *,
    backend: str = "auto",
) -> Model:
    """A copy of a timm or transformers ViT whose attention runs along the edges of `graph`.

    The copy has the same weights and `state_dict` keys, and is called in the same way. The grid is
    that of each input's patches. Class and register tokens hear and are heard by all.

    Args:
        model: The ViT, or a model with one inside it. It is left as it is.
        graph: By default `Routed()`, which keeps the model's features. A pattern, a gallery name or
            another builder changes them, and needs fine-tuning. A list is dealt to the chosen
            layers in turn, again and again, and a list inside it has a graph for each head.
        layers: The layers to convert, counted from 0 or from −1. By default, all.
        backend: As in `attention`.

    Examples:
        >>> import timm, torch, graphattn as ga
        >>> vit = timm.create_model("test_vit", dynamic_img_size=True)
        >>> fast = ga.convert(vit)
        >>> local = ga.convert(vit, graph="halo(4, 2)", layers=range(1, 6))
        >>> local(torch.randn(2, 3, 96, 160)).shape
        torch.Size([2, 1000])
    """
    check_backend(backend)
    family, path = _find_vit(model)
    chosen = _chosen(layers, len(family.attention_layers(model.get_submodule(path))))
    builders = [_builder(each) for each in (graph if isinstance(graph, list | tuple) else [graph])]
    if not 1 <= len(builders) <= len(chosen):
        raise InputError(f"graph lists {len(builders)} graphs for {len(chosen)} layers")

    converted = copy.deepcopy(model)
    vit = converted.get_submodule(path)
    attentions = family.attention_layers(vit)
    tracker = GridTracker()
    tracker.watch(vit, family.patch_projection(vit))
    for turn, layer in enumerate(chosen):
        family.divert(
            attentions[layer], Diversion(builders[turn % len(builders)], tracker, backend)
        )
    return converted


def patch_projection(model: nn.Module) -> nn.Module:
    """The convolution that cuts the patches of the ViT in `model`."""
    family, path = _find_vit(model)
    projection: nn.Module = family.patch_projection(model.get_submodule(path))
    return projection


def _find_vit(model: object) -> tuple[ModuleType, str]:
    """The module that knows the ViT's library, and the ViT's path in `model`."""
    families: list[ModuleType] = []
    if "timm" in sys.modules:  # a library that is not loaded cannot have made the model
        from graphattn.fronts.conversion import timm_vit

        families.append(timm_vit)
    if "transformers" in sys.modules:
        from graphattn.fronts.conversion import transformers_vit

        families.append(transformers_vit)
    found: list[tuple[ModuleType, str]] = []
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if not any(not outer or path.startswith(f"{outer}.") for _, outer in found):
            found += [(family, path) for family in families if family.is_vit(module)]
    name = type(model).__name__
    if not found:
        raise InputError(f"cannot convert a {name}; convert takes {SUPPORTED}")
    if len(found) > 1:
        paths = ", ".join(path for _, path in found)
        raise InputError(f"this {name} holds {len(found)} ViTs ({paths}); convert each by itself")
    return found[0]


def _chosen(layers: object, depth: int) -> list[int]:
    given: list[Any]
    if layers is None or isinstance(layers, slice):
        given = list(range(depth)[layers or slice(None)])
    elif isinstance(layers, Iterable) and not isinstance(layers, str):
        given = [layer for layer, _ in zip(layers, range(depth + 1), strict=False)]
    else:
        given = [layers]
    for layer in given:
        whole = isinstance(layer, Integral) and not isinstance(layer, bool)
        if not (whole and -depth <= layer < depth):
            raise InputError(f"the model's layers are 0 to {depth - 1}, got layer {layer!r}")
    chosen = [int(layer) % depth for layer in given]
    if not chosen or len(set(chosen)) < len(chosen):
        raise InputError(f"layers must name one layer or more, each once, got {layers!r}")
    return chosen


def _builder(graph: Any) -> nn.Module:
    builder = as_builder(graph)
    if builder.state_dict():
        raise InputError(
            f"a converted model keeps its state_dict, so its builder can hold no weights, "
            f"got a {type(builder).__name__} with {', '.join(builder.state_dict())}"
        )
    for own in builder.modules():
        if isinstance(own, Tiled) and own.pattern is not None and own.pattern.ndim != 2:
            raise InputError(f"a ViT needs a 2-D pattern, got a {own.pattern.ndim}-D one")
    return builder
