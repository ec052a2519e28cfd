"""Augmentation: its settings, and the steps for one image and for a batch."""

from collections.abc import Callable
from typing import Annotated, Literal, get_args

import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from torch import Tensor

from graphattn.vision.images.preprocessing import Preprocessing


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
        self.fill = [round(255 * mean) for mean in preprocessing.mean]
        self.classes = classes

    def per_image(self, fitted: bool) -> bool:
        """Whether `image` has work to do, on images that are `fitted` to the model or not."""
        return self.settings.random_crop and not fitted

    def image(self, image: Image.Image) -> Image.Image:
        """A decoded image, augmented and at the model's size."""
        image = image.convert(self.preprocessing.mode)
        if not self.settings.random_crop:
            return self.preprocessing.fit(image)
        from torchvision.transforms import v2  # slow to import

        crop = v2.RandomResizedCrop(self.preprocessing.size, interpolation=Image.Resampling.BICUBIC)
        image = crop(image)
        return image

    def batch(self, pixels: Tensor, labels: Tensor, fitted: bool) -> tuple[Tensor, Tensor]:
        """Inputs and targets from `(batch, height, width, channels)` bytes and their labels."""
        settings = self.settings
        pixels = self._distort(pixels, settings.random_crop and fitted)
        pixels = shift_and_flip(pixels, settings.shift or 0, bool(settings.flip))
        inputs = self.preprocessing.normalize(pixels)
        if settings.erasing:
            inputs = self._erase(inputs)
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
        choices = []
        if self.settings.auto_augment != "none":
            choices.append(policies.auto_augment(self.settings.auto_augment, len(planes)))
        if self.settings.rand_augment:
            choices.append(policies.rand_augment(self.settings.rand_augment, len(planes)))
        for rounds in choices:
            for operations, levels in zip(*rounds, strict=True):
                planes = policies.apply(planes, operations, levels, self.fill)
        return planes.permute(0, 2, 3, 1)

    def _erase(self, inputs: Tensor) -> Tensor:
        from graphattn.vision.data import policies

        return policies.erase(inputs, self.settings.erasing)


class ImageByImage(Augmenter):
    """torchvision's own transforms, whose draws a run with `seeding = 1` depends on."""

    def __init__(self, settings: Augment, preprocessing: Preprocessing, classes: int) -> None:
        super().__init__(settings, preprocessing, classes)
        self.policies: list[Callable[[Image.Image], Image.Image]] = []
        if not settings.has_policy:
            return
        from torchvision.transforms import v2

        bicubic = v2.InterpolationMode.BICUBIC
        if settings.auto_augment != "none":
            policy = v2.AutoAugmentPolicy(settings.auto_augment)
            self.policies.append(v2.AutoAugment(policy, bicubic, self.fill))
        if settings.rand_augment:
            self.policies.append(v2.RandAugment(2, settings.rand_augment, 31, bicubic, self.fill))

    def per_image(self, fitted: bool) -> bool:
        return self.settings.random_crop or self.settings.has_policy

    def image(self, image: Image.Image) -> Image.Image:
        image = super().image(image)
        for policy in self.policies:
            image = policy(image)
        return image

    def _distort(self, pixels: Tensor, crop: bool) -> Tensor:
        return pixels

    def _erase(self, inputs: Tensor) -> Tensor:
        from torchvision.transforms import v2

        erase = v2.RandomErasing(self.settings.erasing, value="random")
        return torch.stack([erase(image) for image in inputs])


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
