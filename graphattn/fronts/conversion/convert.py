"""Running a pretrained model's attention on a graph."""

import copy
import sys
from collections.abc import Iterable, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from graphattn.core.backends.paths import check_backend
from graphattn.core.graphs.builders import GraphLike, Routed
from graphattn.errors import InputError
from graphattn.fronts.conversion.diversion import Diversion
from graphattn.fronts.conversion.extending import original_class as original_class
from graphattn.fronts.conversion.patches import patch_convolution

Model = TypeVar("Model", bound=nn.Module)
Graphs = GraphLike | Sequence[GraphLike]
Layers = int | slice | Iterable[int] | None

SUPPORTED = (
    "timm's VisionTransformer and Eva; transformers' ViT, DeiT, ViT-MSN, DINOv2, DINOv3, I-JEPA, "
    "CLIP and SigLIP, and its models of text or sound, and "
    "models with PyG's GATConv, GATv2Conv, TransformerConv, GCNConv or GINConv"
)


def convert(
    model: Model, graph: Graphs | None = None, layers: Layers = None, *, backend: str = "auto"
) -> Model:
    """A faster copy of a model, which has the same `state_dict` and is called in the same way.

    A timm or transformers ViT runs its attention along the edges of `graph`, on the grid of each
    input's patches. Class and register tokens hear and are heard by all. Any other transformers
    model gets `attn_implementation="graphattn"`, which skips what it masks, with the same results.
    A model with PyG's layers gets those of `graphattn.pyg`, also with the same results.

    Args:
        model: Such a model, or one that holds it. It is left as it is.
        graph: For a ViT, by default `Routed()`, which keeps the model's features. A pattern, a
            gallery name or another builder changes them, and needs fine-tuning. A list is dealt to
            the chosen layers in turn, again and again, and a list inside it has a graph for each
            head. Other models take only `Routed`, for their layers that see everything.
        layers: The layers that get `graph`, counted from 0 or from −1. By default, all.
        backend: As in `attention`, for those layers.

    Examples:
        >>> import timm, torch, graphattn as ga
        >>> vit = timm.create_model("test_vit", dynamic_img_size=True)
        >>> fast = ga.convert(vit)
        >>> local = ga.convert(vit, graph="halo(4, 2)", layers=range(1, 6))
        >>> local(torch.randn(2, 3, 96, 160)).shape
        torch.Size([2, 1000])
    """
    check_backend(backend)
    if _has_pyg_layers(model):
        return _convert_pyg(model, graph, layers, backend)
    if not _vits(model):
        return _convert_text(model, graph, layers, backend)
    family, path = _the_vit(model)
    depth = len(family.attention_layers(model.get_submodule(path)))
    diversions = _dealt("routed" if graph is None else graph, layers, depth, backend)
    converted = copy.deepcopy(model)
    family.divert(converted, converted.get_submodule(path), diversions)
    return converted


def conversion_of(model: nn.Module) -> list[Any] | None:
    """Each layer's graph as plain data or None, if `model` holds a converted ViT."""
    if not builders_of(model) or not _vits(model):
        return None
    family, path = _the_vit(model)
    layers = family.attention_layers(model.get_submodule(path))
    held = [getattr(own[0], "graphattn", None) for own in layers]
    for diversion in held:
        if diversion is not None and diversion.data is None:
            raise InputError(
                f"a conversion to a {type(diversion.builder).__name__} cannot be stored: register "
                "the builder with graphattn.register_builder, and convert with its name"
            )
    return [own and copy.deepcopy(own.data) for own in held]


def apply_conversion(model: Model, data: Sequence[Any], backend: str = "auto") -> Model:
    """A copy of `model` whose `conversion_of` is `data`."""
    layers = [number for number, graph in enumerate(data) if graph is not None]
    return convert(model, [data[number] for number in layers], layers, backend=backend)


def builders_of(model: nn.Module) -> list[nn.Module]:
    """Those of the converted layers, which `model.modules()` does not reach."""
    held = [vars(module).get("graphattn") for module in model.modules()]
    return [part for own in held if isinstance(own, Diversion) for part in own.builder.modules()]


def patch_projection(model: nn.Module) -> nn.Conv2d:
    """The convolution that cuts the patches of the ViT in `model`."""
    family, path = _the_vit(model)
    return patch_convolution(family.embedding(model.get_submodule(path)))


def _convert_text(model: Model, graph: Graphs | None, layers: Layers, backend: str) -> Model:
    if "transformers" not in sys.modules or not isinstance(model, nn.Module):
        raise _unsupported(model)
    from graphattn.fronts.conversion import transformers_models as family

    if not family.text_models(model):
        raise _unsupported(model)
    diversions, name = {}, type(model).__name__
    if graph is not None:
        diversions = _dealt(graph, layers, len(family.attention_layers(model)), backend)
    elif layers is not None or backend != "auto":
        raise InputError(f"a {name} is converted whole; layers and backend are for graph=Routed()")
    for diversion in diversions.values():
        if type(diversion.builder) is not Routed:
            raise InputError(f"a {name} is no ViT, so graph can only be Routed, got {graph!r}")
    converted = copy.deepcopy(model)
    family.divert_text(converted, diversions)
    return converted


def _has_pyg_layers(model: object) -> bool:
    if "torch_geometric" not in sys.modules or not isinstance(model, nn.Module):
        return False
    from graphattn.fronts.pyg.conversion import has_layers

    return has_layers(model)


def _convert_pyg(model: Model, graph: Graphs | None, layers: Layers, backend: str) -> Model:
    from graphattn.fronts.pyg.conversion import swapped

    if graph is not None or layers is not None or backend != "auto":
        raise InputError(
            "a model with PyG's layers takes no graph, layers or backend; "
            "to convert a ViT or a text model inside it, pass that part alone"
        )
    return swapped(model)


def _vits(model: object) -> list[tuple[ModuleType, str]]:
    """For each ViT, the module that knows its library, and its path in `model`."""
    families: list[ModuleType] = []
    if "timm" in sys.modules:  # a library that is not loaded cannot have made the model
        from graphattn.fronts.conversion import timm_vit

        families.append(timm_vit)
    if "transformers" in sys.modules:
        from graphattn.fronts.conversion import transformers_models

        families.append(transformers_models)
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return [(family, path) for path, own in modules for family in families if family.is_vit(own)]


def _the_vit(model: object) -> tuple[ModuleType, str]:
    if not (found := _vits(model)):
        raise _unsupported(model)
    if len(found) > 1:
        name, paths = type(model).__name__, ", ".join(path for _, path in found)
        raise InputError(f"this {name} holds {len(found)} ViTs ({paths}); convert each by itself")
    return found[0]


def _unsupported(model: object) -> InputError:
    return InputError(f"cannot convert a {type(model).__name__}; convert takes {SUPPORTED}")


def _dealt(graph: Graphs, layers: Layers, depth: int, backend: str) -> dict[int, Diversion]:
    chosen = _chosen(layers, depth)
    graphs: Sequence[Any] = graph if isinstance(graph, list | tuple) else [graph]
    if not 1 <= len(graphs) <= len(chosen):
        raise InputError(f"graph lists {len(graphs)} graphs for {len(chosen)} layers")
    return {
        layer: Diversion.on(graphs[turn % len(graphs)], backend)
        for turn, layer in enumerate(chosen)
    }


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
