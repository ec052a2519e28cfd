"""Augmentation: its settings, and the steps for one image and for a batch."""

from collections.abc import Callable
from typing import Annotated, Literal, get_args

import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from torch import Tensor

from graphattn.images.preprocessing import Preprocessing


class Settings(BaseModel):
    """Settings that refuse unknown names and non-finite numbers, and never change."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_value(cls, value: object, info: ValidationInfo) -> object:
        """`mixup = true` would otherwise mean 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("takes a value, not true or false")
        return value


class Augment(Settings):
    """The `[augment]` table. `shift` and `flip` are chosen from the data if left out."""

    shift: Annotated[int, Field(ge=0)] | None = None
    flip: bool | None = None
    random_crop: bool = False
    auto_augment: Literal["none", "cifar10", "imagenet", "svhn"] = "none"
    rand_augment: Annotated[int, Field(ge=0, le=30)] = 0
    erasing: Annotated[float, Field(ge=0, le=1)] = 0
    mixup: Annotated[float, Field(ge=0)] = 0
    cutmix: Annotated[float, Field(ge=0)] = 0

    @property
    def per_image(self) -> bool:
        """Whether a step works on one image at a time, which is slow."""
        return self.random_crop or self.auto_augment != "none" or self.rand_augment > 0


class Augmenter:
    """Applies an `Augment`, drawing from torch's global generator on the CPU."""

    def __init__(self, settings: Augment, preprocessing: Preprocessing, classes: int) -> None:
        self.settings, self.preprocessing = settings, preprocessing
        self.crop: Callable[[Image.Image], Image.Image] = preprocessing.fit
        self.policies: list[Callable[[Image.Image], Image.Image]] = []
        self.erase: Callable[[Tensor], Tensor] | None = None
        self.mixes: list[Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = []
        if not (settings.per_image or settings.erasing or settings.mixup or settings.cutmix):
            return

        from torchvision.transforms import v2  # slow to import

        bicubic = v2.InterpolationMode.BICUBIC
        fill = [round(255 * mean) for mean in preprocessing.mean]
        if settings.random_crop:
            self.crop = v2.RandomResizedCrop(preprocessing.size, interpolation=bicubic)
        if settings.auto_augment != "none":
            policy = v2.AutoAugmentPolicy(settings.auto_augment)
            self.policies.append(v2.AutoAugment(policy, bicubic, fill))
        if settings.rand_augment:
            self.policies.append(v2.RandAugment(2, settings.rand_augment, 31, bicubic, fill))
        if settings.erasing:
            self.erase = v2.RandomErasing(settings.erasing, value="random")
        for mix, alpha in ((v2.MixUp, settings.mixup), (v2.CutMix, settings.cutmix)):
            if alpha:
                self.mixes.append(mix(alpha=alpha, num_classes=classes))

    def image(self, image: Image.Image) -> Image.Image:
        """A decoded image, augmented and at the model's size."""
        image = self.crop(image.convert(self.preprocessing.mode))
        for policy in self.policies:
            image = policy(image)
        return image

    def batch(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and targets from `(batch, height, width, channels)` bytes and their labels."""
        pixels = shift_and_flip(pixels, self.settings.shift or 0, bool(self.settings.flip))
        inputs = self.preprocessing.normalize(pixels)
        if self.erase:
            inputs = torch.stack([self.erase(image) for image in inputs])
        if self.mixes:
            return self.mixes[int(torch.randint(len(self.mixes), ()))](inputs, labels)
        return inputs, labels


def shift_and_flip(pixels: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each image by up to `shift` pixels, repeating its edge, and mirror half of them."""
    count, height, width, channels = pixels.shape
    down, right = torch.randint(-shift, shift + 1, (2, count, 1))
    rows = (torch.arange(height) + down).clamp(0, height - 1)
    columns = (torch.arange(width) + right).clamp(0, width - 1)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    rows += torch.arange(count)[:, None] * height
    sources = rows[:, :, None] * width + columns[:, None, :]
    return pixels.reshape(-1, channels).index_select(0, sources.flatten()).view(pixels.shape)
