"""`model.safetensors`: weights, settings, class names and preprocessing, and no code."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphattn.errors import InputError
from graphattn.images.preprocessing import Preprocessing
from graphattn.models import baseline, create_model
from graphattn.models.archive import read_archive, write_archive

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
        cls, described: Mapping[str, Any], weights: Mapping[str, Tensor], backend: str = "auto"
    ) -> "ImageClassifier":
        """The inverse of `describe`, in eval mode. It draws no random numbers."""
        with torch.random.fork_rng(devices=[]):
            model = build_model(**described["model"], backend=backend)
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:400]
            raise InputError(f"the saved weights do not fit the model: {reason}") from None
        steps = described["preprocessing"]
        sequences = {key: tuple(steps[key]) for key in ("size", "mean", "std")}
        return cls(model.eval(), tuple(described["classes"]), Preprocessing(**steps | sequences))


def build_model(name: str, **settings: Any) -> nn.Module:
    """`create_model`, which here also takes `timm/NAME`."""
    if name.startswith(baseline.PREFIX):
        return baseline.Baseline(name, **settings)
    return create_model(name, **settings)


def save(classifier: ImageClassifier, path: str | Path) -> None:
    """Write a model file, atomically."""
    write_archive(Path(path), "model", classifier.describe(), classifier.model.state_dict())


def load_classifier(run: str | Path, *, backend: str = "auto") -> ImageClassifier:
    """The model of a run folder or model file, with its class names and preprocessing."""
    path = Path(run).expanduser()
    if not path.exists():
        raise InputError(f"there is no run folder or model file at {path}")
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise InputError(f"{path} has no {MODEL_FILE}; a run has one after its first epoch")
        path /= MODEL_FILE
    return ImageClassifier.rebuild(*read_archive(path, "model"), backend)


def load(run: str | Path, *, backend: str = "auto") -> nn.Module:
    """Load a trained model, on the CPU and in eval mode. No code from the file is run.

    Args:
        run: A run folder, or its `model.safetensors`.
        backend: The attention back end to use.

    Returns:
        The model, with two more attributes: `classes`, the name of each logit, and `read_image`,
            which turns an image file into the model's input, `(1, channels, height, width)`.

    Examples:
        >>> import graphattn as ga
        >>> model = ga.load("runs/first")  # doctest: +SKIP
        >>> model.classes[model(model.read_image("boot.png")).argmax()]  # doctest: +SKIP
        'Ankle boot'
    """
    saved = load_classifier(run, backend=backend)
    model: Any = saved.model
    model.classes, model.read_image = saved.classes, saved.preprocessing.read
    return saved.model
