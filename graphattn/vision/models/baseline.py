"""timm's models, named `timm/NAME`: baselines, and backbones with pretrained weights."""

import difflib
import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from graphattn.errors import InputError, check_choice
from graphattn.vision.models.foreign import CONVERSION, Foreign, fetching

PREFIX = "timm/"

# Our option names and timm's. Others are refused: some of timm's would open files named in a run.
OPTIONS = {"drop_path": "drop_path_rate", "patch_size": "patch_size"}
_SWITCHES = ("dynamic_img_size", "dynamic_img_pad")
OPTIONS |= {name: name for name in _SWITCHES}


def import_timm() -> ModuleType:
    """The timm package, or a message that says how to get it."""
    try:
        import timm
    except ImportError:
        raise InputError("timm's models need timm: pip install 'graphattn[timm]'") from None
    module: ModuleType = timm
    return module


class Baseline(Foreign):
    """A freshly initialised timm model. A tag, as in `resnet18.a1_in1k`, names weights."""

    def __init__(
        self,
        name: str,
        *,
        num_classes: int,
        img_size: tuple[int, int],
        in_chans: int,
        backend: str = "auto",
        **options: Any,
    ) -> None:
        for option in options:
            check_choice("option for a timm model", option, [*OPTIONS, *CONVERSION])
        spec = {"name": name, "num_classes": num_classes, "in_chans": in_chans}
        spec |= {option: options[option] for option in options if option in OPTIONS}
        spec["img_size"] = img_size
        super().__init__(_create(spec), spec)
        self._convert(options, backend)

    def load_pretrained(self) -> list[str]:
        """Fetch the weights, which timm fits to the size and the channels. None is left out."""
        with fetching(self._spec["name"]), torch.random.fork_rng(devices=[]):
            self.net.load_state_dict(_create(self._spec, pretrained=True).state_dict())
        return []

    def reset_classifier(self, num_classes: int) -> None:
        self.net.reset_classifier(num_classes)
        self._spec["num_classes"] = num_classes


def settings_of(model: Any) -> dict[str, Any]:
    """Those that a ViT keeps as attributes, where they are not the defaults."""
    patches = getattr(model, "patch_embed", None)
    stated = {name: getattr(model, name, getattr(patches, name, None)) for name in _SWITCHES}
    stated["img_size"] = getattr(patches, "img_size", None)
    return {name: value for name, value in stated.items() if value}


def expected_input(name: str) -> dict[str, Any]:
    """The fields of `Preprocessing` that the published weights were trained with."""
    timm, architecture = import_timm(), _checked(name)
    published = timm.get_pretrained_cfg(architecture)
    if published is None or not published.has_weights:
        raise InputError(f"timm has no pretrained weights for {architecture}")
    return published_steps(vars(published))


def published_steps(published: Mapping[str, Any]) -> dict[str, Any]:
    """A `pretrained_cfg` as fields of `Preprocessing`."""
    return {
        "size": tuple(published["input_size"][1:]),
        "mean": tuple(published["mean"]),
        "std": tuple(published["std"]),
        "crop": min(published.get("crop_pct") or 1, 1),
        "resize": published.get("interpolation", "bicubic"),
        "stretch": published.get("crop_mode") == "squash",
    }


def backbone(name: str) -> torch.nn.Module:
    """A published ViT that takes any input size."""
    create = functools.partial(import_timm().create_model, _checked(name), dynamic_img_size=True)
    try:
        with torch.device("meta"):
            create()
    except TypeError:
        raise InputError(f"{name} is no ViT that takes any input size") from None
    with fetching(name):
        model: torch.nn.Module = create(pretrained=True)
    return model


def _checked(name: str) -> str:
    timm, architecture = import_timm(), name.removeprefix(PREFIX)
    tagged = "." in architecture
    known = timm.list_pretrained() if tagged else timm.list_models()
    if architecture not in known:
        near = difflib.get_close_matches(architecture, known)
        hint = f"; the nearest are {', '.join(near)}" if near else ""
        kind = "weights" if tagged else "architecture"
        raise InputError(f"timm has no {kind} {architecture!r}{hint}")
    return architecture


def _create(spec: Mapping[str, Any], pretrained: bool = False) -> Any:
    create = functools.partial(import_timm().create_model, _checked(spec["name"]), pretrained)
    options = {option: spec[option] for option in OPTIONS if option in spec}
    settings = {OPTIONS[option]: value for option, value in options.items()}
    settings |= {"num_classes": spec["num_classes"], "in_chans": spec["in_chans"]}
    try:
        try:
            return create(img_size=tuple(spec["img_size"]), **settings)
        except TypeError:  # convolutional models take any size, and no such argument
            return create(**settings)
    except (TypeError, AssertionError) as error:
        given = options or spec["img_size"]
        raise InputError(f"{spec['name']} cannot be built with {given}: {error}") from None
