"""`model.safetensors`: weights, settings, class names and preprocessing, and no code."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.errors import InputError
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models import baseline, huggingface
from graphattn.vision.models.archive import read_archive, write_archive
from graphattn.vision.models.foreign import OWN, Foreign, logits_of
from graphattn.vision.models.presets import from_settings
from graphattn.vision.models.stored_biases import make_stored_biases

MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class ImageClassifier:
    """A model with what it takes to use it.

    `preprocessing.read(path)` turns an image file into the model's input, and `classes[i]` names
    its output `i`.
    """

    model: nn.Module
    classes: tuple[str, ...]
    preprocessing: Preprocessing

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON holds it."""
        model: Any = self.model
        return {
            "model": model.spec(),
            "classes": self.classes,
            "preprocessing": asdict(self.preprocessing),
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
        spec = described["model"]
        if module is None:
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
        steps = Preprocessing.from_dict(described["preprocessing"])
        return cls(model.eval(), tuple(described["classes"]), steps)

    @classmethod
    def adopt(
        cls, module: nn.Module, classes: Sequence[str], preprocessing: Preprocessing
    ) -> "ImageClassifier":
        """A user's module, with the settings that build it again if any do. It is not copied."""
        spec = _likely_spec(module, len(classes), preprocessing)
        with suppress(InputError, RuntimeError), torch.random.fork_rng(devices=[]):
            twin: Any = build_model(**spec, backend=getattr(module, "backend", "auto"))
            model = _wrapped(module, twin.spec())
            make_stored_biases(twin, model.state_dict())
            twin.load_state_dict(model.state_dict())
            if _probe(twin, preprocessing).allclose(_probe(model, preprocessing), 1e-2, 1e-3):
                return cls(model, tuple(classes), preprocessing)
        unnamed = Foreign(module, {"name": OWN, "class": type(module).__name__})
        return cls(unnamed, tuple(classes), preprocessing)

    def write(self, path: str | Path) -> None:
        """Write a model file, atomically."""
        write_archive(Path(path), "model", self.describe(), self.model.state_dict())

    def for_use(self, module: nn.Module | None = None) -> nn.Module:
        """The model, or the user's `module` inside it, with the attributes that `load` names."""
        model: Any = self.model if module is None else module
        model.classes, model.preprocessing = self.classes, self.preprocessing
        model.read_image = self.preprocessing.read
        return self.model if module is None else module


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


def _wrapped(module: Any, spec: Mapping[str, Any]) -> nn.Module:
    """`module` with the `state_dict` keys of a model that `spec` describes."""
    native = spec["name"] != OWN and hasattr(module, "spec")
    return module if native else Foreign(module, spec)


def _likely_spec(module: Any, classes: int, view: Preprocessing) -> dict[str, Any]:
    sizes = {"num_classes": classes, "img_size": view.size, "in_chans": view.channels}
    if hasattr(module, "spec"):
        with suppress(InputError, TypeError):
            return {"name": OWN, **module.spec()}
    elif architecture := getattr(module, "pretrained_cfg", {}).get("architecture"):
        return {"name": baseline.PREFIX + architecture, **sizes}
    elif kind := getattr(getattr(module, "config", None), "model_type", None):
        return {"name": huggingface.PREFIX + kind, "architecture": module.config.to_dict(), **sizes}
    return {"name": OWN}


@torch.no_grad()
def _probe(model: nn.Module, view: Preprocessing) -> Tensor:
    """The logits of two fixed images, leaving every part in the mode that it was in."""
    modes = {module: module.training for module in model.modules()}
    images = torch.randn(2, view.channels, *view.size, generator=torch.Generator().manual_seed(0))
    try:
        return logits_of(model.eval()(images.to(next(model.parameters(), images)))).float().cpu()
    finally:
        for module, training in modes.items():
            module.training = training


def save(
    model: nn.Module,
    path: str | Path,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
) -> None:
    """Write an image classifier as a file for `load`, `graphattn predict` and `graphattn export`.

    Args:
        model: One of `create_model`'s, timm's or transformers'. Of any other module the file holds
            only the weights, which `load` puts into the module that you give it.
        path: The file to write, such as `mine.safetensors`.
        classes: The name of each logit. By default the model's own, or else numbers.
        preprocessing: A loaded model's, or any of `size`, `mean`, `std` and `crop` in a dict. What
            is left out is the model's own, or else leaves the pixels between 0 and 1.

    Examples:
        >>> import graphattn as ga
        >>> model = ga.create_model("pat_nano", num_classes=2)
        >>> ga.save(model, "pets.safetensors", classes=["cat", "dog"])
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"save takes an nn.Module and then a path, got a {type(model).__name__}")
    if not isinstance(preprocessing, Preprocessing):
        preprocessing = Preprocessing.from_dict(stated_input(model) | dict(preprocessing or {}))
    try:
        count = _probe(model, preprocessing).shape[-1]
    except RuntimeError as error:
        raise InputError(f"the model cannot take the images of {preprocessing}: {error}") from None
    given = getattr(model, "classes", range(count)) if classes is None else classes
    names = [given] if isinstance(given, str) else [str(name) for name in given]
    if not len(names) == len(set(names)) == count:
        raise InputError(
            f"the model has {count:,} outputs, so classes needs as many different names, "
            f"got {len(set(names)):,} in {len(names):,}"
        )
    classifier, file = ImageClassifier.adopt(model, names, preprocessing), Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    classifier.write(file / MODEL_FILE if file.is_dir() else file)
    if classifier.describe()["model"]["name"] == OWN:
        warnings.warn(
            f"{file} holds the weights, but only your code can build this {type(model).__name__}: "
            "ga.load needs model=, and predict and export cannot use it",
            stacklevel=2,
        )


def stated_input(model: Any) -> dict[str, Any]:
    """What a model says of its input: the fields of `Preprocessing`, and `channels`, if known."""
    if isinstance(getattr(model, "preprocessing", None), Preprocessing):
        return asdict(model.preprocessing)
    if hasattr(model, "settings") and hasattr(model, "spec"):
        return {"size": model.settings.img_size, "channels": model.settings.in_chans}
    if published := getattr(model, "pretrained_cfg", None):
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        return {"size": size or published["input_size"][1:]} | {
            key: published[key] for key in ("mean", "std")
        }
    if isinstance(size := getattr(getattr(model, "config", None), "image_size", None), int):
        return {"size": size}
    return {}


def read_model_file(run: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the weights of a run folder or model file."""
    path = Path(run).expanduser()
    if not path.exists():
        raise InputError(f"there is no run folder or model file at {path}")
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise InputError(f"{path} has no {MODEL_FILE}; a run has one after its first epoch")
        path /= MODEL_FILE
    return read_archive(path, "model")


def load_classifier(run: str | Path, *, backend: str = "auto") -> ImageClassifier:
    """The model of a run folder or model file, with its class names and preprocessing."""
    return ImageClassifier.rebuild(*read_model_file(run), backend)


def load(run: str | Path, *, backend: str = "auto", model: nn.Module | None = None) -> nn.Module:
    """Load a trained model, on the CPU and in eval mode. No code from the file is run.

    Args:
        run: A run folder, or its `model.safetensors`.
        backend: The attention back end to use.
        model: A module to put the weights in. One of your own design needs this.

    Returns:
        The model, with three more attributes. `classes` names each logit. `preprocessing` has
            `size`, `crop`, `mean` and `std`. `read_image` applies that to a file, a PIL image, an
            array or a tensor, and gives the model's input, `(1, channels, height, width)`.

    Examples:
        >>> import graphattn as ga
        >>> model = ga.load("runs/first")  # doctest: +SKIP
        >>> model.classes[model(model.read_image("boot.png")).argmax()]  # doctest: +SKIP
        'Ankle boot'
    """
    return ImageClassifier.rebuild(*read_model_file(run), backend, model).for_use(model)
