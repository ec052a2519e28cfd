"""Converting transformers' models, and bringing back a ViT's conversion when it is loaded."""

import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils.versions import require_version

from graphattn.core.graphs.builders import Routed
from graphattn.errors import InputError
from graphattn.fronts.conversion.diversion import Diversion, describe
from graphattn.fronts.conversion.extending import Methods, extend, original_class
from graphattn.fronts.conversion.patches import patch_grid
from graphattn.fronts.transformers.attention import InImage, attend
from graphattn.fronts.transformers.masks import make_mask

NAME = "graphattn"
SAVED_NAME = "graphattn: import graphattn.transformers before loading this model"
"""What a saved ViT with a graph asks for. transformers quotes it in refusing an unknown name."""
VIT_TYPES = (
    *("vit", "deit", "vit_msn", "dinov2", "dinov2_with_registers", "dinov3_vit", "ijepa"),
    *("clip_vision_model", "siglip_vision_model"),
)
_UNSTORED = "a builder that cannot be stored"


def check_version() -> None:
    require_version("transformers>=5.20", "graphattn needs it: pip install -U transformers")


def is_vit(module: nn.Module) -> bool:
    typed = getattr(getattr(module, "config", None), "model_type", None) in VIT_TYPES
    return typed and "embeddings" in dict(module.named_children())


def embedding(vit: Any) -> nn.Module:
    module: nn.Module = vit.embeddings
    return module


def attention_layers(model: nn.Module) -> list[list[nn.Module]]:
    """Those of each numbered layer. A decoder has two, and peft may hold several copies."""
    found: dict[str, list[nn.Module]] = {}
    for path, module in model.named_modules():
        numbered = re.match(r"(.*\.)?\d+(?=\.|$)", path)
        if numbered and _uses_the_interface(original_class(module)):
            found.setdefault(numbered[0], []).append(module)
    return list(found.values())


@functools.cache
def _uses_the_interface(kind: type) -> bool:
    if issubclass(kind, PreTrainedModel):
        return False
    methods = [inspect.unwrap(own) for _, own in inspect.getmembers(kind, inspect.isfunction)]
    return any("ALL_ATTENTION_FUNCTIONS" in own.__code__.co_names for own in methods)


def text_models(model: nn.Module) -> list[Any]:
    """The outermost of transformers' models in `model`, but for those that only see images."""
    if not isinstance(model, PreTrainedModel):
        return [found for child in model.children() for found in text_models(child)]
    if model.main_input_name == "pixel_values":
        return []
    if not attention_layers(model) or _picks_its_attention_by_name(type(model)):
        raise _without_the_interface(model)
    return [model]


def _picks_its_attention_by_name(kind: type[PreTrainedModel]) -> bool:
    """Whether its layers come from a table of the implementations, in which ours cannot be."""
    names = vars(sys.modules[kind.__module__]) if _is_in_library(kind) else {}
    has_table = any(name.endswith("_ATTENTION_CLASSES") for name in names)
    return has_table and not kind._supports_attention_backend


def _without_the_interface(model: nn.Module) -> InputError:
    return InputError(
        f"{type(model).__name__} does not use transformers' attention interface, so graphattn "
        "cannot run its attention; keep its default attn_implementation"
    )


def divert_text(model: nn.Module, diversions: dict[int, Diversion]) -> None:
    for own in text_models(model):
        own.set_attn_implementation(NAME)
    _attach(model, diversions, _layer_methods)


def divert(model: nn.Module, vit: Any, diversions: dict[int, Diversion]) -> None:
    root = next(kind for kind in original_class(vit).__mro__ if _is_in_library(kind))
    extend(vit, root, _vit_methods)
    if not vit.config.output_attentions:  # which transformers allows for eager attention only
        vit.config._attn_implementation = NAME
    _attach(vit, diversions, _vit_layer_methods)

    held = [getattr(layers[0], "graphattn", None) for layers in attention_layers(vit)]
    if all(own is None or type(own.builder) is Routed for own in held):
        record = None  # the original is the better model
    else:
        record = [own and (own.data or _UNSTORED) for own in held]
    outer = [own for own in model.modules() if isinstance(own, PreTrainedModel)]
    for config in [own.config for own in outer if vit in own.modules()]:
        _store(config, "attn_implementation", record and SAVED_NAME)
    _store(vit.config, "graphattn", record)


def _is_in_library(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")


def _store(config: object, key: str, value: object) -> None:
    """Have `save_pretrained` write `value`, unless it is None."""
    vars(config).pop(key, None)
    if value is not None:
        vars(config)[key] = value


def _attach(model: nn.Module, diversions: dict[int, Diversion], methods: Methods) -> None:
    check_version()
    layer: Any
    for number, layers in enumerate(attention_layers(model)):
        for layer in layers:
            extend(layer, original_class(layer), methods)
            if number in diversions:
                # With its own configuration, it stays converted under `set_attn_implementation`.
                layer.graphattn, layer.config = diversions[number], copy.copy(layer.config)
                layer.config._attn_implementation_internal = NAME


def _layer_methods(root: Any) -> dict[str, Callable[..., Any]]:
    return {"extra_repr": describe}


def _vit_layer_methods(root: Any) -> dict[str, Callable[..., Any]]:
    """Not every layer passes its keywords on to the interface, but all pass their mask."""

    @functools.wraps(root.forward)
    def forward(
        layer: Any, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **named: Any
    ) -> Any:
        grid = named.pop("graphattn_grid", None)
        if layer.config._attn_implementation in (NAME, SAVED_NAME):
            attention_mask = InImage(attention_mask, grid, named.get("output_attentions"))
        return root.forward(layer, hidden_states, attention_mask, *args, **named)

    return {"forward": forward, "extra_repr": describe}


def _vit_methods(root: Any) -> dict[str, Callable[..., Any]]:
    @functools.wraps(root.forward)
    def forward(vit: Any, *args: Any, **named: Any) -> Any:
        images = args[0] if args else named.get("pixel_values")
        if isinstance(images, Tensor) and images.ndim == 4:  # if not, the model says what is wrong
            named["graphattn_grid"] = patch_grid(vit.embeddings, images.shape[2:])
        return root.forward(vit, *args, **named)

    return {"forward": forward}


def _on_new_child(parent: Any, name: str, child: nn.Module | None) -> None:
    """transformers tells an implementation nothing of a model being built, but torch does."""
    if not isinstance(parent, PreTrainedModel) or child is None:
        return
    asked = parent.config._attn_implementation == NAME and _is_in_library(type(parent))
    if asked and (
        not parent._can_set_attn_implementation() or _picks_its_attention_by_name(type(parent))
    ):
        raise _without_the_interface(parent)
    inner = vars(child.config) if isinstance(child, PreTrainedModel) else {}
    if inner.get("attn_implementation") == SAVED_NAME:  # so that it is refused as a whole too
        _store(parent.config, "attn_implementation", SAVED_NAME)
    record = vars(parent.config).get("graphattn")
    if record and is_vit(parent) and attention_layers(child) and not attention_layers(parent):
        parent._modules[name] = child
        _restore(parent, record)


def _restore(vit: nn.Module, record: list[Any]) -> None:
    if _UNSTORED in record or len(record) != len(attention_layers(vit)):
        raise InputError(
            f"this {type(vit).__name__} was saved with graphs that cannot be built for it; set "
            "graphattn = None in its configuration, load it, and call graphattn.convert as before"
        )
    divert(vit, vit, {number: Diversion.on(data) for number, data in enumerate(record) if data})


for _name in (NAME, SAVED_NAME):
    AttentionInterface.register(_name, attend)
    AttentionMaskInterface.register(_name, make_mask)
register_module_module_registration_hook(_on_new_child)
