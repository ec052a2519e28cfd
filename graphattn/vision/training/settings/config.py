"""Every setting of a training, with its default and its limits."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from graphattn.core.graphs.builders.stored import as_trained
from graphattn.errors import InputError, check_choice
from graphattn.vision.data.augment import Augment, Settings
from graphattn.vision.data.sources import SAMPLE

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=4096)]

# These say where and how a run is computed, not what it computes, so a resume may change them.
MACHINE_SETTINGS = (
    *("data", "backend", "device", "workers", "threads", "accumulate"),
    *("grad_checkpointing", "compile", "save_minutes", "tensorboard", "tf32", "deterministic"),
)

# A run stores every setting. One that has these, but lacks a later setting, is older than that
# setting and takes the value that does what was done then.
_ALWAYS_STORED = {"betas", "grad_checkpointing", "save_minutes", "tensorboard"}
_EARLIER = {"optimizer": "adamw", "schedule": "cosine"}
_RETIRED = "seeding"

# The fields' defaults suit a laptop model and Muon. These are for other kinds of training.
_LAPTOP_WIDTH = 128
_GENTLE = {"lr": 2e-3, "weight_decay": 0.05}
_FINE_TUNING = _GENTLE | {"optimizer": "adamw", "lr": 1e-4, "batch_size": 32}
_FROZEN = _FINE_TUNING | {"lr": 2e-3, "epochs": 20}

# Arguments of `create_model` that are not for the `[model]` table, and what decides them.
NOT_MODEL_OPTIONS = {
    "num_classes": "the data decides it",
    "in_chans": "set channels",
    "img_size": "set img_size",
    "backend": "set backend",
}


class Distill(Settings):
    """The `[distill]` table: `(1 − alpha)·CE + alpha·tau²·KL(teacher ‖ student)`."""

    teacher: str
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.5
    tau: Positive = 1.0


class Config(Settings):
    """The settings of a training. `load_config` makes one from a file, a recipe and changes."""

    data: str = SAMPLE
    img_size: tuple[Side, Side] | None = None
    channels: Side | None = None
    center_crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    finetune: str | None = None
    pretrained: bool = False
    freeze: bool = False

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    epochs: Count = 8
    batch_size: Count = 64
    optimizer: Literal["muon", "adamw"] = "muon"
    schedule: Literal["linear", "cosine"] = "linear"
    lr: Positive = 0.014
    min_lr: NonNegative = 0.0
    warmup: Share = 0.05
    weight_decay: NonNegative = 0.2
    betas: tuple[Share, Share] = (0.9, 0.99)
    clip_grad: NonNegative = 1.0
    label_smoothing: Share = 0.1
    ema_decay: Share = 0.0
    precision: Literal["float32", "bfloat16", "float16"] = "float32"

    backend: str = "auto"
    device: str = "auto"
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    accumulate: Count = 1
    grad_checkpointing: bool = False
    compile: bool = False
    save_minutes: NonNegative = 5.0
    tensorboard: bool = False
    tf32: bool = False
    deterministic: bool = False

    model: dict[str, Any] = Field(default_factory=dict)
    augment: Augment = Augment()
    distill: Distill | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_it_was(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        settings = {name: value for name, value in settings.items() if name != _RETIRED}
        if not settings.keys() >= _ALWAYS_STORED:
            return settings
        if isinstance(model := settings.get("model"), Mapping) and "graph" in model:
            settings["model"] = {**model, "graph": as_trained(model["graph"])}
        return _EARLIER | settings

    @field_validator("img_size", mode="before")
    @classmethod
    def _pair(cls, size: object) -> object:
        sides = re.split("[xX×,]", str(size)) if isinstance(size, int | str) else size
        return [*sides, *sides] if isinstance(sides, list) and len(sides) == 1 else sides

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        smoothed = self.label_smoothing and "label_smoothing" in self.model_fields_set
        if self.distill and self.distill.alpha == 1 and smoothed:
            raise ValueError("label_smoothing does nothing with distill.alpha = 1")
        if self.pretrained and self.finetune:
            raise ValueError("pretrained and finetune both name the first weights; keep one")
        if self.freeze and not (self.pretrained or self.finetune):
            raise ValueError("freeze would keep random weights; add pretrained or finetune")
        if not isinstance(self.model.get("name", ""), str):
            raise ValueError(f"model.name must be text, got {self.model['name']!r}")
        for option in NOT_MODEL_OPTIONS.keys() & self.model.keys():
            raise ValueError(f"model.{option} cannot be set: {NOT_MODEL_OPTIONS[option]}")
        return self

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "Config":
        """Validate nested settings, naming each one that is wrong."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            problems = dict.fromkeys(_describe(problem) for problem in error.errors())
            raise InputError("\n".join(problems)) from None

    def with_defaults(self, pretrained: bool, width: float = _LAPTOP_WIDTH) -> "Config":
        """These settings, with those that were left out chosen for the kind of training.

        `width` is the usual longer side of the model's matrices. Muon's step on a matrix grows with
        the root of that, which the default rate undoes.
        """
        defaults: dict[str, Any] = {}
        if self.freeze or pretrained:
            defaults |= _FROZEN if self.freeze else _FINE_TUNING
        elif self.optimizer == "adamw" or self.finetune:
            defaults |= _GENTLE
        elif width > _LAPTOP_WIDTH:
            defaults["lr"] = float(f"{self.lr * (_LAPTOP_WIDTH / width) ** 0.5:.2g}")
        if self.distill and self.distill.alpha == 1:
            defaults["label_smoothing"] = 0.0
        return self.from_dict(
            self.to_dict()
            | {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        )

    def to_dict(self) -> dict[str, Any]:
        """The settings as TOML and JSON hold them."""
        return self.model_dump(mode="json", exclude_none=True)


def _describe(problem: Mapping[str, Any]) -> str:
    path = [part for part in problem["loc"] if isinstance(part, str)]
    name = ".".join(path)
    if problem["type"] == "extra_forbidden":
        tables: dict[str, type[Settings]] = {"augment": Augment, "distill": Distill}
        prefix = name.removesuffix(path[-1])
        known = tables.get(prefix.rstrip("."), Config).model_fields
        try:
            check_choice("setting", name, [prefix + field for field in known])
        except InputError as error:
            return str(error)
    if problem["type"] == "missing":
        return f"{name} is missing a value"
    message = str(problem["msg"]).removeprefix("Value error, ")
    return (
        f"{name}: {message[0].lower()}{message[1:]}, got {problem['input']!r}" if name else message
    )
