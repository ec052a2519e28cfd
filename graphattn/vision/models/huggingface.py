"""transformers' image classifiers, named `hf/OWNER/NAME` or `hf/FOLDER`. No remote code is run."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from graphattn.errors import InputError, check_choice
from graphattn.support.printing import hushed
from graphattn.vision.models.foreign import CONVERSION, Foreign, fetching
from graphattn.vision.models.parts import logits_of

PREFIX = "hf/"

# What a stored architecture leaves out, as do names that begin with an underscore: the old task,
# and all that could make transformers fetch or run code.
_DROPPED = (
    *("id2label", "label2id", "num_labels", "architectures", "transformers_version", "dtype"),
    *("torch_dtype", "auto_map", "attn_implementation", "experts_implementation"),
    *("quantization_config", "name_or_path", "graphattn"),
)


class HuggingFace(Foreign):
    """`architecture` is its configuration. Without one it is fetched, with the weights if asked."""

    def __init__(
        self,
        name: str,
        *,
        num_classes: int,
        img_size: tuple[int, int],
        in_chans: int,
        backend: str = "auto",
        architecture: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        library = _import()
        for option in options:
            check_choice("option for a transformers model", option, CONVERSION)
        if architecture is None:
            with fetching(name):
                architecture, _ = library.PretrainedConfig.get_config_dict(name[len(PREFIX) :])
                if not architecture:
                    raise OSError("it has no config.json")
            record = architecture.get("vision_config", architecture).get("graphattn")
            if record and not options.keys() & {"pattern", "graph"}:  # it was saved converted
                options["conversion"] = record
        architecture = _plain(architecture)
        config = _config(name, architecture, num_classes)
        if in_chans != (channels := getattr(config, "num_channels", 3)):
            raise InputError(f"{name} takes {channels} channels, got channels = {in_chans}")
        net = library.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
        self._source = name
        # A folder's path says who wrote the file, and is of no use to whoever gets it.
        on_hub = (
            re.fullmatch(r"hf(/\w[\w.-]*){1,2}", name) and not Path(name[len(PREFIX) :]).is_dir()
        )
        name = name if on_hub else PREFIX + architecture["model_type"]
        spec = {"name": name, "num_classes": num_classes, "img_size": img_size}
        super().__init__(net, spec | {"in_chans": in_chans, "architecture": architecture})
        resamples = "interpolate_pos_encoding" in inspect.signature(net.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if resamples else {}
        self._convert(options, backend)

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.net(images, **self._arguments))

    def load_pretrained(self) -> list[str]:
        """Fetch all weights but the head's. Gives the names of those that the source lacks."""
        name = self._source
        with fetching(name), _without_bars(), torch.random.fork_rng(devices=[]):
            source, report = type(self.net).from_pretrained(
                name[len(PREFIX) :],
                config=_config(name, self._spec["architecture"], self._spec["num_classes"]),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                dtype=torch.float32,
            )
        self.net.load_state_dict(source.state_dict())
        head = tuple(f"{path}." for path in self._head_paths())
        body = [key for key, _ in source.named_parameters() if not key.startswith(head)]
        return [key for key in body if key in report["missing_keys"]]

    def get_classifier(self) -> tuple[nn.Module, ...]:
        return tuple(map(self.net.get_submodule, self._head_paths()))

    def reset_classifier(self, num_classes: int) -> None:
        for path in self._head_paths():
            parent, _, child = path.rpartition(".")
            layer = nn.Linear(self.net.get_submodule(path).in_features, num_classes)
            setattr(self.net.get_submodule(parent), child, layer)
        self._spec["num_classes"] = num_classes

    def _head_paths(self) -> list[str]:
        """transformers puts each head beside the base model, under names that differ."""
        base = set(self.net.base_model.modules())
        return [
            path
            for path, layer in self.net.named_modules()
            if layer not in base and getattr(layer, "out_features", 0) == self._spec["num_classes"]
        ]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        if not self.net.supports_gradient_checkpointing:
            raise InputError(f"{self._spec['name']} cannot take grad_checkpointing")
        with hushed():  # the names that replace these in transformers 6 came after 5.0
            if enable:
                self.net.gradient_checkpointing_enable({"use_reentrant": False})
            else:
                self.net.gradient_checkpointing_disable()

    def no_weight_decay(self) -> set[str]:
        tables = ("position", "_token", "class_embedding")
        return {name for name, _ in self.named_parameters() if any(t in name for t in tables)}


def expected_input(name: str) -> dict[str, Any]:
    """The model's image processor, as fields of `Preprocessing`."""
    library = _import()
    with fetching(name):
        stated = library.AutoImageProcessor.from_pretrained(
            name[len(PREFIX) :], trust_remote_code=False
        ).to_dict()
    if not {"height", "shortest_edge"} & {*(stated.get("size") or ())}:
        raise InputError(f"the image processor of {name} states no input size")
    return _framing(stated) | _normalisation(stated)


def _framing(stated: Mapping[str, Any]) -> dict[str, Any]:
    """A processor resizes both sides or the shorter one, and may then cut out the centre."""

    def sides(key: str) -> list[int]:
        return [stated[key].get(s) or stated[key]["shortest_edge"] for s in ("height", "width")]

    resized = sides("size")
    size = sides("crop_size") if stated.get("do_center_crop") else resized
    crop = (stated.get("crop_pct") or 1) * size[0] / resized[0]
    stretch, kind = bool(stated["size"].get("height")), stated["image_processor_type"]
    if kind.startswith("ConvNext") and size[0] >= 384:  # these rules are in their code alone
        stretch, crop = True, 1
    elif kind.startswith("Levit") and not stretch:
        crop = 224 / 256
    elif kind.startswith("Perceiver"):
        size, stretch, crop = resized, False, 1 / crop
    return {
        "size": tuple(size),
        "crop": min(crop, 1),
        "resize": Image.Resampling(stated.get("resample", Image.Resampling.BICUBIC)).name.lower(),
        "stretch": stretch,
    }


def _normalisation(stated: Mapping[str, Any]) -> dict[str, Any]:
    normalises = stated.get("do_normalize") and "image_mean" in stated
    moments = (stated["image_mean"], stated["image_std"]) if normalises else (0.0, 1.0)
    mean, std = (np.broadcast_to(each, np.shape(each) or 3) for each in moments)
    if stated.get("rescale_offset"):  # this and the next are EfficientNet's
        mean = mean + 1
    if stated.get("include_top"):
        std = std * stated["image_std"]
    factor = stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1
    white = round(255 * factor, 6)
    return {
        "mean": tuple((mean / white).tolist()),
        "std": tuple((std / white).tolist()),
        "bgr": bool(stated.get("do_flip_channel_order")),
    }


def backbone(name: str) -> nn.Module:
    """The published model without a head, on torch's attention. Of CLIP, the image side."""
    library = _import()
    with fetching(name), _without_bars():
        model = library.AutoModel.from_pretrained(
            name[len(PREFIX) :], attn_implementation="sdpa", trust_remote_code=False
        )
    vision: nn.Module = getattr(model, "vision_model", model)
    return vision


def _import() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("hf/ models need it: pip install 'graphattn[transformers]'") from None
    return transformers


def _plain(architecture: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without what `_DROPPED` names, at any depth."""

    def kept(table: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in table.items() if k not in _DROPPED and not k.startswith("_")}

    plain: dict[str, Any] = json.loads(json.dumps(architecture), object_hook=kept)
    return plain


def _config(name: str, architecture: Mapping[str, Any], num_classes: int) -> Any:
    from transformers.models.auto import modeling_auto

    kind = architecture.get("model_type")
    if kind in (None, "timm_wrapper"):
        raise InputError(f"{name} is no transformers model; one of timm's is named timm/NAME")
    if kind not in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise InputError(
            f"transformers has no image classifier for {name}, whose type is {kind!r}, "
            "and no code from a model's own files is run"
        )
    return _import().AutoConfig.for_model(**_plain(architecture), num_labels=num_classes)


@contextmanager
def _without_bars() -> Iterator[None]:
    bars = _import().utils.logging
    shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            bars.enable_progress_bar()
