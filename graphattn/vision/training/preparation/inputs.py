"""How the data becomes the model's input, from what the caller, the data and the model declare."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphattn.errors import InputError
from graphattn.vision.data.survey import Survey
from graphattn.vision.data.torch_datasets import TorchData
from graphattn.vision.data.transforms import Steps
from graphattn.vision.images.preprocessing import FRAMING, REMEDY, Preprocessing
from graphattn.vision.models.declared import Declared
from graphattn.vision.training.preparation.task import Task
from graphattn.vision.training.settings.config import Config

_MOMENTS = ("mean", "std")
_SHAPE = ("size", "channels", "bgr")


def gives_floats(task: Task) -> bool:
    """Whether the data is a caller's Dataset of floats, which may be a model's input already."""
    return isinstance(task.dataset, TorchData) and task.survey.has_floats


def choose_input(
    config: Config, task: Task, model: Declared, given: Mapping[str, Any], own: bool = False
) -> Preprocessing:
    """`given` is the caller's `preprocessing`. `own` says that the module is of their design."""
    transform = task.dataset.steps if isinstance(task.dataset, TorchData) else None
    steps = {"size": task.survey.size, "channels": task.survey.channels}
    read = transform is not None and transform.complete
    known = transform.known if transform and read else {}
    # A publisher's crop is for its weights, and for images that no Dataset has prepared.
    published = model.pretrained and not (transform or gives_floats(task))
    frames = published or ("floats" in model.steps and not read)
    steps |= _among(model.steps, *_SHAPE, *FRAMING * frames) | _among(known, *FRAMING)
    steps["shown"] = not isinstance(task.dataset, TorchData) or task.dataset.shown
    if "mean" in model.steps:
        steps["channels"] = len(model.steps["mean"])
    steps |= _asked(config, steps, model, known) | _among(given, *_SHAPE, *FRAMING)
    if steps["channels"] not in task.survey.moments:
        raise InputError(
            f"the images have {task.survey.channels} bands, and the model takes {steps['channels']}"
        )
    stated = {key: value for key, value in given.items() if key not in (*_SHAPE, *FRAMING)}
    if gives_floats(task):
        steps |= _for_floats(task.survey, transform, model, stated, own, steps["channels"])
    else:
        steps |= _for_images(task.survey, model, stated, steps["channels"])
    view = Preprocessing.from_dict(steps | {"scales": task.dataset.scales} | stated)
    if view.floats == "raw" and task.survey.has_bytes:
        raise InputError(
            "the data mixes 8-bit images with numbers that are not pixels from 0 to 1; give all "
            "images in one form"
        )
    return view


def _among(steps: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: steps[key] for key in keys if key in steps}


def describe_values(view: Preprocessing) -> str:
    """A note on how numbers other than bytes reach the model."""
    if view.floats == "normalised" or ({*view.mean}, {*view.std}) == ({0}, {1}):
        return "The floats reach the model as they are."
    mean, std = (", ".join(f"{value:.3g}" for value in each) for each in (view.mean, view.std))
    return f"The values are normalised with mean {mean} and deviation {std}."


def _asked(
    config: Config, steps: Mapping[str, Any], model: Declared, known: Mapping[str, Any]
) -> dict[str, Any]:
    asked: dict[str, Any] = {"size": config.img_size, "channels": config.channels}
    if "mean" in model.steps and config.channels not in (None, steps["channels"]):
        raise InputError(
            f"channels = {config.channels} contradicts the model: it has {steps['channels']}"
        )
    if "center_crop" in config.model_fields_set and config.center_crop != steps.get("crop"):
        asked |= {"crop": config.center_crop}
        if "crop" in known:
            raise InputError(
                f"center_crop = {config.center_crop:g} contradicts the Dataset's transform, which "
                f"keeps {steps['crop']:g} of each side"
            )
    return {key: value for key, value in asked.items() if value}


def _for_images(
    found: Survey, model: Declared, stated: Mapping[str, Any], channels: int
) -> dict[str, Any]:
    """Pixels take the model's normalisation, if it has one. Other numbers take their own."""
    floats = "pixels" if found.pixels else "raw"
    if stated.keys() & _MOMENTS:
        return {"floats": floats}
    # A run of one's own may have learnt from such floats. A published model has not.
    if found.has_bytes or not found.has_floats or "floats" in model.steps:
        alike = (model.steps.get("floats") == "raw") == (floats == "raw")
        if "mean" in model.steps and alike:
            return _among(model.steps, *_MOMENTS) | {"floats": floats}
        if model.pretrained and "mean" not in model.steps and found.pixels:
            raise InputError(f"the pretrained model declares no normalisation; give {REMEDY}")
    mean, std = found.moments[channels]
    return {"mean": mean, "std": std, "floats": floats}


def _for_floats(
    found: Survey,
    transform: Steps | None,
    model: Declared,
    stated: Mapping[str, Any],
    own: bool,
    channels: int,
) -> dict[str, Any]:
    """A Dataset's floats are normalised at most once. `raw` ones leave files unreadable."""
    known = transform.known if transform else {}
    read = transform is not None and transform.complete
    pixels = "mean" not in known and (read or found.pixels)
    if stated.keys() & _MOMENTS:
        if pixels and own and not read and "floats" not in stated:
            raise InputError(
                "the Dataset's floats lie in 0..1, so they may have been through that mean and std "
                "or not; add 'floats': 'normalised' or 'floats': 'pixels' to preprocessing"
            )
        return {"floats": "pixels" if pixels else "normalised"}
    if read and not pixels:
        return _among(known, *_MOMENTS) | {"floats": "normalised"}
    if model.steps.get("floats") == "raw" and not read and "mean" not in known:
        return _among(model.steps, *_MOMENTS, "floats")
    if not pixels:
        return {"floats": "raw"}
    floats = "pixels" if read or not transform or stated or found.has_bytes else "raw"
    if own:
        return {"floats": floats}
    as_pixels = replace(found, pixels=True, has_bytes=True)
    return _for_images(as_pixels, model, {}, channels) | {"floats": floats}
