"""A model with its classes and its preprocessing, and the settings that build it again."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.core.graphs.builders.stored import as_trained
from graphattn.errors import InputError
from graphattn.fronts.conversion.convert import conversion_of
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models import baseline, huggingface
from graphattn.vision.models.archive import write_archive
from graphattn.vision.models.base import Classifier
from graphattn.vision.models.foreign import CONVERSION, OWN, Foreign
from graphattn.vision.models.parts import head_of
from graphattn.vision.models.presets import from_settings
from graphattn.vision.models.stored_biases import make_stored_biases
from graphattn.vision.models.structure import same_structure


@dataclass(frozen=True)
class ImageClassifier:
    """A model with what it takes to use it.

    `preprocessing.read(path)` turns an image file into the model's input, and `classes[i]` names
    its output `i`.
    """

    model: nn.Module
    classes: tuple[str, ...]
    preprocessing: Preprocessing

    @property
    def image_shape(self) -> tuple[int, ...]:
        return (self.preprocessing.channels, *self.preprocessing.size)

    @cached_property
    def head(self) -> nn.Module | None:
        """The layer that makes the logits, if one does."""
        with suppress(RuntimeError):  # a model that cannot run is reported where it is tried
            return head_of(self.model, self.image_shape)
        return None

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON holds it."""
        model: Any = self.model
        return {
            "model": model.spec(),
            "classes": self.classes,
            "preprocessing": self.preprocessing.to_stored(),
        }

    @classmethod
    def rebuild(
        cls,
        described: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        backend: str = "auto",
        module: nn.Module | None = None,
    ) -> "ImageClassifier":
        """The inverse of `describe`, in eval mode, in any `module`. It draws no random numbers."""
        model = restore_model(described["model"], weights, backend, module)
        steps = Preprocessing.from_stored(described["preprocessing"])
        return cls(model, tuple(described["classes"]), steps)

    @classmethod
    def adopt(
        cls, module: nn.Module, classes: Sequence[str], preprocessing: Preprocessing
    ) -> "ImageClassifier":
        """A user's module, with the settings that build it again if any do. It is not copied."""
        with suppress(InputError, RuntimeError, TypeError), torch.random.fork_rng(devices=[]):
            spec = _claimed_spec(module, len(classes), preprocessing)
            conversion = conversion_of(module)
            stock: Any = build_model(**spec)
            if conversion_of(stock) != conversion:
                spec = {key: spec[key] for key in spec if key not in CONVERSION}
                stock = build_model(**spec, conversion=conversion)
            make_stored_biases(stock, module.state_dict())
            if is_stock(module, stock):
                return cls(_wrapped(module, stock.spec()), tuple(classes), preprocessing)
        return cls(unnamed(module), tuple(classes), preprocessing)

    def write(self, path: str | Path) -> None:
        """Write a model file, atomically."""
        write_archive(Path(path), "model", self.describe(), self.model.state_dict())


def build_model(name: str, **settings: Any) -> nn.Module:
    """A preset, `timm/NAME` or `hf/NAME`, untrained, from settings that are plain data."""
    if name == OWN:
        kind = settings.get("class", "module")
        raise InputError(
            f"the model is a {kind} of your own, and a file holds no code to build one; in Python, "
            f"give model={kind}(…) to ga.load or ga.train"
        )
    if name.startswith(baseline.PREFIX):
        return baseline.Baseline(name, **settings)
    if name.startswith(huggingface.PREFIX):
        return huggingface.HuggingFace(name, **settings)
    return from_settings(name, **settings)


def restore_model(
    spec: Mapping[str, Any], weights: Mapping[str, Tensor], backend: str, module: nn.Module | None
) -> nn.Module:
    """A stored model in eval mode: built from `spec`, or else in `module`."""
    if module is None:
        spec = {**spec, "graph": as_trained(spec["graph"])} if "graph" in spec else spec
        with torch.random.fork_rng(devices=[]):
            model = build_model(**spec, backend=backend)
        make_stored_biases(model, weights)
    else:
        model = _wrapped(module, spec)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"the saved weights do not fit the model: {reason}") from None
    return model.eval()


def is_stock(module: nn.Module, stock: Any) -> bool:
    """Whether `module` computes what a model of `build_model`'s would with its weights."""
    bare = isinstance(stock, Foreign) and not isinstance(module, Foreign)
    alike = same_structure(module, stock.net if bare else stock)
    return alike and conversion_of(module) == conversion_of(stock)


def unnamed(module: nn.Module) -> Foreign:
    """A module that only its author's code can build."""
    return Foreign(module, {"name": OWN, "class": type(module).__name__})


def _wrapped(module: nn.Module, spec: Mapping[str, Any]) -> nn.Module:
    """`module` with the `state_dict` keys and the `spec` of a stored model."""
    if spec["name"] == OWN or not isinstance(module, Classifier | Foreign):
        return Foreign(module, spec)
    if isinstance(module, Foreign):
        module = copy.copy(module)  # it shares the weights
        module._spec = dict(spec)
    return module


def _claimed_spec(module: Any, classes: int, view: Preprocessing) -> dict[str, Any]:
    """The settings that a module says it was built from. It may have been edited since."""
    if isinstance(module, Classifier | Foreign):
        return module.spec()
    sizes = {"num_classes": classes, "img_size": view.size, "in_chans": view.channels}
    if architecture := (getattr(module, "pretrained_cfg", None) or {}).get("architecture"):
        return {"name": baseline.PREFIX + architecture, **sizes, **baseline.settings_of(module)}
    if kind := getattr(getattr(module, "config", None), "model_type", None):
        return {"name": huggingface.PREFIX + kind, "architecture": module.config.to_dict(), **sizes}
    return {"name": OWN}
