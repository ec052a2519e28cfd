"""What a module says of its input and its classes, wherever in it that is said."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from graphattn.errors import InputError
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models import baseline, huggingface
from graphattn.vision.models.base import Classifier


@dataclass(frozen=True)
class Declared:
    """A model's input, as far as the model knows it.

    Attributes:
        steps: Fields of `Preprocessing`, and `channels`.
        pretrained: Whether its weights are known to have been trained. timm's do not tell.
        any_size: Whether its `size` is only a custom.
        nested: Whether it is a part of the module that says so, which may resize for it.
    """

    steps: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = False
    any_size: bool = False
    nested: bool = False


def declared_input(module: nn.Module) -> Declared:
    """The module's own, or else its backbone's. Backbones that disagree declare no steps."""
    if own := _own_input(module):
        return own
    parts = map(declared_input, module.children())
    inner = [each for each in parts if each.pretrained or "mean" in each.steps]
    if not inner:
        return Declared()
    if any(_normalisation(each) != _normalisation(inner[0]) for each in inner):
        return Declared(pretrained=True, nested=True)
    return replace(inner[0], nested=True)


def _normalisation(declared: Declared) -> list[tuple[float, ...]]:
    return [tuple(declared.steps.get(key, ())) for key in ("mean", "std")]


def _own_input(model: Any) -> Declared | None:
    if isinstance(steps := getattr(model, "preprocessing", None), Preprocessing):
        return Declared(asdict(steps) | {"channels": steps.channels}, pretrained=True)
    published = getattr(model, "pretrained_cfg", None) or {}
    if isinstance(model, Classifier) and "label_names" not in published:  # else it holds a run
        return Declared({"size": model.settings.img_size, "channels": model.settings.in_chans})
    if published:
        return _timm_input(model, published)
    if is_transformers_image_model(model):
        if source := model.config.name_or_path:
            with suppress(InputError):
                return Declared(huggingface.expected_input(huggingface.PREFIX + source), True)
        known = {"size": "image_size", "channels": "num_channels"}
        stated = {key: getattr(model.config, name, None) for key, name in known.items()}
        tower = model.config.base_config_key  # cut from such as CLIP, it has lost its source
        return Declared({key: stated[key] for key in stated if stated[key]}, bool(source or tower))
    return None


def _timm_input(model: Any, published: dict[str, Any]) -> Declared:
    size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    steps = {"size": size or published["input_size"][1:], "channels": len(published["mean"])}
    first = published.get("first_conv") or ""
    with suppress(AttributeError):
        layer = model.get_submodule(first if isinstance(first, str) else first[0])
        steps["channels"] = layer.in_channels
    if steps["channels"] == len(published["mean"]):  # else `in_chans` has replaced the first layer
        steps = baseline.published_steps(published) | steps
    return Declared(steps, any_size=not size and not published.get("fixed_input_size"))


def is_transformers_image_model(model: Any) -> bool:
    config = getattr(model, "config", None)
    theirs = hasattr(model, "save_pretrained") and hasattr(config, "model_type")
    return theirs and "pixel_values" in inspect.signature(model.forward).parameters


def declared_classes(module: nn.Module, count: int) -> tuple[str, ...] | None:
    """The names of its `count` outputs. A name that comes twice gets its number the second time."""
    for names in _name_lists(module):
        if len(names) == count and names[0] != "LABEL_0":
            seen: Counter[str] = Counter()
            distinct = []
            for number, name in enumerate(map(str, names)):
                distinct.append(f"{name} ({number})" if seen[name] else name)
                seen[name] += 1
            return tuple(distinct)
    return None


def _name_lists(module: nn.Module) -> Iterator[list[Any]]:
    for part in module.modules():
        labels = getattr(getattr(part, "config", None), "id2label", None) or {}
        timms = (getattr(part, "pretrained_cfg", None) or {}).get("label_names")
        for names in (getattr(part, "classes", None), [labels[n] for n in sorted(labels)], timms):
            if isinstance(names, list | tuple) and names:
                yield list(names)
