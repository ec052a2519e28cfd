"""`model.safetensors`: weights, settings, class names and preprocessing, and no code."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from graphattn.errors import InputError
from graphattn.vision.images.preprocessing import FRAMING, REMEDY, Preprocessing
from graphattn.vision.images.scale import Scales
from graphattn.vision.models.archive import is_archive, read_archive, write_archive
from graphattn.vision.models.classifier import ImageClassifier, restore_model, unnamed
from graphattn.vision.models.declared import (
    declared_classes,
    declared_input,
    is_transformers_image_model,
)
from graphattn.vision.models.foreign import OWN
from graphattn.vision.models.parts import output_for

MODEL_FILE, CHECKPOINT_FILE = "model.safetensors", "checkpoint.safetensors"
SPLIT_FILE, CONFIG_FILE, METRICS_FILE = "split.safetensors", "config.toml", "metrics.jsonl"


class Origin(NamedTuple):
    """Where a model's weights come from, so that a further training can avoid its images.

    Attributes:
        scales: Those by which the run read arrays as bytes.
        split: The content of the run's `split.safetensors`, as the run may be gone by then.
    """

    run: str
    scales: Scales
    classes: Sequence[str]
    split: tuple[dict[str, Any], dict[str, Tensor]] | None

    @classmethod
    def of(cls, run: str | Path) -> "Origin":
        """A model that cannot be read is reported elsewhere."""
        path, scales, classes, split = Path(run).expanduser().resolve(), Scales(), (), None
        with suppress(InputError):
            header = read_model_file(path)[0]
            classes = header["classes"]
            scales = Preprocessing.from_stored(header["preprocessing"] or {}).scales
            split = read_archive((path if path.is_dir() else path.parent) / SPLIT_FILE, "split")
        return cls(str(path), scales, classes, split)

    def mark(self, model: nn.Module) -> None:
        """In every part, since any may become the backbone of another module."""
        for part in model.modules():
            vars(part)["_origin"] = self


def origins_of(module: nn.Module) -> list[Origin]:
    """Those of the parts that came from a run."""
    marks = (vars(part).get("_origin") for part in module.modules())
    return [*{id(mark): mark for mark in marks if isinstance(mark, Origin)}.values()]


def is_run(folder: Path) -> bool:
    """Whether a training has begun there."""
    begun = any((folder / name).exists() for name in (METRICS_FILE, SPLIT_FILE, CHECKPOINT_FILE))
    return begun and (folder / CONFIG_FILE).exists()


def save(
    model: nn.Module,
    path: str | Path,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
) -> None:
    """Write a model as a file for `load`, `graphattn predict` and `graphattn export`.

    Args:
        model: A classifier of `create_model`'s, timm's or transformers', converted or not. Of any
            other module the file holds only the weights, which `load` puts into the module that
            you give it.
        path: The file to write, such as `mine.safetensors`. A run's own files are not replaced.
        classes: The name of each logit. By default the model's own, or else numbers.
        preprocessing: A loaded model's, or any of `size`, `mean`, `std` and `crop` in a dict. What
            is left out is the model's own or its backbone's. A model that has none, and is not of
            transformers, takes pixels between 0 and 1.

    Examples:
        >>> import graphattn as ga
        >>> model = ga.create_model("pat_nano", num_classes=2)
        >>> ga.save(model, "pets.safetensors", classes=["cat", "dog"])
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"save takes an nn.Module and then a path, got a {type(model).__name__}")
    file = _destination(Path(path).expanduser())
    view, output = _input_of(model, preprocessing), None
    if view:
        try:
            with torch.no_grad():
                output = output_for(model, torch.zeros(1, view.channels, *view.size))
        except Exception as error:  # a user's `forward` raises what it likes
            if preprocessing:
                raise InputError(f"the model cannot take the images of {view}: {error}") from None
            view = None  # a part of it takes such images, but the whole takes something else
    names = _names(model, classes, output.shape[1:] if isinstance(output, Tensor) else None)
    stored: Any = ImageClassifier.adopt(model, names, view).model if view else unnamed(model)
    header = {"model": stored.spec(), "classes": names, "preprocessing": view and view.to_stored()}
    file.parent.mkdir(parents=True, exist_ok=True)
    write_archive(file, "model", header, stored.state_dict())
    if stored.spec()["name"] == OWN:
        warnings.warn(
            f"{file} holds the weights, but only your code can build this {type(model).__name__}: "
            "ga.load needs model=, and predict and export cannot use it",
            stacklevel=2,
        )


def _destination(path: Path) -> Path:
    file = path / MODEL_FILE if path.is_dir() else path
    of_a_run = (MODEL_FILE, CHECKPOINT_FILE, SPLIT_FILE, CONFIG_FILE, METRICS_FILE)
    if file.name.lower() in of_a_run and is_run(file.parent):
        raise InputError(f"{file} belongs to a run, and is not replaced; give another file's name")
    if path.is_dir() and file.exists() and not is_archive(file):
        raise InputError(f"{file} is another library's, and is not replaced; give a file's name")
    return file


def _input_of(
    model: nn.Module, given: Preprocessing | Mapping[str, Any] | None
) -> Preprocessing | None:
    if isinstance(given, Preprocessing):
        return given
    declared, given = declared_input(model), dict(given or {})
    mine = given and not declared.pretrained  # the caller trained it, with no publisher's crop
    steps = {key: declared.steps[key] for key in declared.steps if not (mine and key in FRAMING)}
    steps |= given
    if given.keys() & {"mean", "std"} and declared.steps.get("floats") == "raw":
        untouched = {*declared.steps["mean"]} == {0} and {*declared.steps["std"]} == {1}
        steps |= {"floats": "normalised" if untouched else "pixels"} | given
    unstated = not steps.keys() & {"mean", "std"}
    if unstated and (declared.pretrained or is_transformers_image_model(model)):
        raise InputError(f"this {type(model).__name__} declares no normalisation; give {REMEDY}")
    return Preprocessing.from_dict(steps) if given or "size" in steps else None


def _names(
    model: nn.Module, classes: Sequence[str] | None, shape: Sequence[int] | None
) -> list[str]:
    """`shape` is that of one image's output, if that is a tensor: logits, or a map of each."""
    if classes is None:
        named = declared_classes(model, shape[0]) if shape else None
        return [*(named or map(str, range(shape[0] if shape and len(shape) == 1 else 0)))]
    names = [classes] if isinstance(classes, str) else [str(name) for name in classes]
    if len(set(names)) < len(names) or (shape and len(names) not in (shape[0], shape[-1])):
        raise InputError(
            f"the model has {shape[0] if shape else len(names):,} outputs, so classes needs as "
            f"many different names, got {len(set(names)):,} in {len(names):,}"
        )
    return names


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
    header, weights = read_model_file(run)
    restored = restore_model(header["model"], weights, backend, model)
    loaded = restored if model is None else model.eval()
    view = header["preprocessing"] and Preprocessing.from_stored(header["preprocessing"])
    added = {"classes": tuple(header["classes"]), "preprocessing": view}
    added["read_image"] = view.read if view else _no_steps
    Origin.of(run).mark(loaded)
    vars(loaded).update({k: v for k, v in added.items() if k not in loaded._modules})
    return loaded


def _no_steps(image: object) -> NoReturn:
    raise InputError(
        "the model was saved without its input; give ga.save preprocessing={'size': …}"
    )
