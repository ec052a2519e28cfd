"""Augmentation: its settings, and the steps for one image and for a batch."""

from typing import Annotated, Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from torch import Tensor

from graphattn.vision.images.memory import as_picture
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.images.reading import Decoded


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
    """The `[augment]` table. Left out, `shift` follows the size, and `flip` a named data set."""

    shift: Annotated[int, Field(ge=0)] | None = None
    flip: bool | Literal["colour"] | None = None
    random_crop: bool = False
    auto_augment: Literal["none", "cifar10", "imagenet", "svhn"] = "none"
    rand_augment: Annotated[int, Field(ge=0, le=30)] = 0
    erasing: Annotated[float, Field(ge=0, le=1)] = 0
    mixup: Annotated[float, Field(ge=0)] = 0
    cutmix: Annotated[float, Field(ge=0)] = 0

    @property
    def has_policy(self) -> bool:
        return self.auto_augment != "none" or self.rand_augment > 0

    @property
    def changes_nothing(self) -> bool:
        return not any(value for value in vars(self).values() if value != "none")


class Augmenter:
    """Applies an `Augment`, drawing from torch's global generator on the CPU.

    Only the random crop of an image that is not yet at the model's size is made image by image.
    """

    def __init__(self, settings: Augment, preprocessing: Preprocessing, classes: int) -> None:
        self.settings, self.preprocessing = settings, preprocessing
        self.classes = classes

    def crop(self, image: Decoded) -> NDArray[Any]:
        """A random box of an interpreted image, as `Preprocessing.fit` would give it."""
        from torchvision.transforms import v2  # slow to import

        view = self.preprocessing
        crop = v2.RandomResizedCrop(view.size, interpolation=Image.Resampling.BICUBIC)
        if not isinstance(image, Image.Image):
            if image.dtype != np.uint8 or not view.mode:
                return np.asarray(crop(torch.tensor(image).permute(2, 0, 1)).permute(1, 2, 0))
            image = as_picture(image)
        return np.atleast_3d(np.asarray(crop(image.convert(view.mode))))

    def batch(self, pixels: Tensor, labels: Tensor, fitted: bool) -> tuple[Tensor, Tensor]:
        """Inputs and targets from `(batch, height, width, channels)` images and their labels."""
        settings = self.settings
        pixels = self._distort(pixels, settings.random_crop and fitted)
        pixels = shift_and_flip(pixels, settings.shift or 0, bool(settings.flip))
        inputs = self.preprocessing.normalize(pixels)
        if settings.erasing:
            from graphattn.vision.data import policies

            inputs = policies.erase(inputs, settings.erasing)
        if not (settings.mixup or settings.cutmix):
            return inputs, labels
        from torchvision.transforms import v2

        kinds = ((v2.MixUp, settings.mixup), (v2.CutMix, settings.cutmix))
        mixes = [mix(alpha=alpha, num_classes=self.classes) for mix, alpha in kinds if alpha]
        inputs, targets = mixes[int(torch.randint(len(mixes), ()))](inputs, labels)
        return inputs, targets

    def _distort(self, pixels: Tensor, crop: bool) -> Tensor:
        if not (crop or self.settings.has_policy):
            return pixels
        from graphattn.vision.data import policies

        planes = pixels.permute(0, 3, 1, 2).contiguous()
        planes = policies.random_crop(planes) if crop else planes
        if self.settings.has_policy and planes.is_floating_point():
            planes = self._policies_on_floats(planes)
        elif self.settings.has_policy:
            planes = self._policies(planes, [round(255 * mean) for mean in self.preprocessing.mean])
        return planes.permute(0, 2, 3, 1)

    def _policies(self, planes: Tensor, fill: list[int]) -> Tensor:
        from graphattn.vision.data import policies

        choices = []
        if self.settings.auto_augment != "none":
            choices.append(policies.auto_augment(self.settings.auto_augment, len(planes)))
        if self.settings.rand_augment:
            choices.append(policies.rand_augment(self.settings.rand_augment, len(planes)))
        for rounds in choices:
            for operations, levels in zip(*rounds, strict=True):
                planes = policies.apply(planes, operations, levels, fill)
        return planes

    def _policies_on_floats(self, inputs: Tensor) -> Tensor:
        """The policies are defined on 256 levels, which are spread over the batch's range."""
        values = self.preprocessing.restore(inputs)
        black, level = values.min(), ((values.max() - values.min()) / 255).clamp(min=1e-30)
        planes = ((values - black) / level).round().byte()
        planes = self._policies(planes, planes.float().mean((0, 2, 3)).int().tolist())
        return self.preprocessing.standardize(planes * level + black)


def shift_and_flip(pixels: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each image by up to `shift` pixels, repeating its edge, and mirror half of them."""
    count, height, width, channels = pixels.shape
    down, right = torch.randint(-shift, shift + 1, (2, count, 1))
    rows = (torch.arange(height) + down).clamp(0, height - 1)
    columns = (torch.arange(width) + right).clamp(0, width - 1)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    rows, columns = (t.to(pixels.device, non_blocking=pixels.is_cuda) for t in (rows, columns))
    sources = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    planes = pixels.permute(0, 3, 1, 2).flatten(2).gather(2, sources.expand(-1, channels, -1))
    return planes.view(count, channels, height, width).permute(0, 2, 3, 1)
