"""From a decoded image to a model's input."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from graphattn.errors import InputError, check_choice, check_count
from graphattn.vision.images.memory import Picture, as_image
from graphattn.vision.images.reading import read_image
from graphattn.vision.images.scale import FULL_RANGE, Scales


@dataclass(frozen=True)
class Preprocessing:
    """Cut out the centre, resize it bicubically to `size`, and normalise each channel.

    Attributes:
        size: The model's input as (height, width).
        mean: Per channel, for pixels scaled to 0–1. One value means grey, three mean RGB.
        std: Likewise.
        crop: The share, by side, that is kept of the largest centred box of the input's shape.
        scales: What is black and white in images that are not bytes.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    scales: Scales = FULL_RANGE

    @classmethod
    def from_dict(cls, steps: Mapping[str, Any]) -> Self:
        """Only `size` is needed. One number serves both sides, or all `channels`."""
        for key in steps:
            check_choice(
                "preprocessing step", key, ("size", "mean", "std", "crop", "scales", "channels")
            )
        if "size" not in steps:
            raise InputError("this model does not state its input: give preprocessing={'size': …}")
        try:
            mean, std = np.broadcast_arrays(steps.get("mean", 0.0), steps.get("std", 1.0))
            channels = steps.get("channels", mean.size if mean.ndim else 3)
            mean, std = np.broadcast_to(np.array([mean, std], float).reshape(2, -1), (2, channels))
            height, width = np.broadcast_to(steps["size"], 2).tolist()
            crop = float(steps.get("crop", 1))
            scales = Scales.from_data(steps.get("scales", FULL_RANGE))
            if not (
                channels in (1, 3)
                and np.isfinite([mean, std]).all()
                and std.all()
                and 0 < crop <= 1
            ):
                raise ValueError
        except (ValueError, TypeError):
            raise InputError(
                "preprocessing takes a size, a mean and a std other than 0 for each of 1 or 3 "
                f"channels, and a crop up to 1, got {dict(steps)}"
            ) from None
        size = check_count("size", height), check_count("size", width)
        return cls(size, tuple(mean.tolist()), tuple(std.tolist()), crop, scales)

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def mode(self) -> str:
        """The channels as Pillow names them."""
        return "L" if self.channels == 1 else "RGB"

    @property
    def decode_size(self) -> int:
        """The shorter side below which decoding at a reduced scale would lose detail."""
        return 2 * max(self.size)

    def fit(self, image: Image.Image) -> Image.Image:
        """The part of `image` that the model sees, at its size and with its channels."""
        height, width = self.size
        scale = self.crop * min(image.height / height, image.width / width)
        left = max(0, (image.width - scale * width) / 2)
        top = max(0, (image.height - scale * height) / 2)
        box = (left, top, image.width - left, image.height - top)
        return image.convert(self.mode).resize((width, height), Image.Resampling.BICUBIC, box)

    def normalize(self, pixels: Tensor) -> Tensor:
        """`(batch, height, width, channels)` bytes as `(batch, channels, height, width)` floats."""
        scaled = rearrange(pixels, "b h w c -> b c h w").contiguous() / 255
        return self.standardize(scaled)

    def standardize(self, scaled: Tensor) -> Tensor:
        """Normalise `(batch, channels, height, width)` pixels that run from 0 to 1."""
        mean, std = self._statistics(scaled)
        return (scaled - mean).div_(std)

    def restore(self, inputs: Tensor) -> Tensor:
        """The inverse of `standardize`."""
        mean, std = self._statistics(inputs)
        return inputs * std + mean

    def read(self, path: str | Path | Picture) -> Tensor:
        """A file, or an image in memory, as a `(1, channels, height, width)` input."""
        if isinstance(path, str | os.PathLike):
            image = self.fit(read_image(path, self.decode_size, self.scales))
        else:
            image = self.fit(as_image(path, self.scales))
        return self.normalize(torch.tensor(np.atleast_3d(np.asarray(image)))[None])

    def _statistics(self, like: Tensor) -> tuple[Tensor, ...]:
        both = torch.tensor([self.mean, self.std], dtype=like.dtype).view(2, -1, 1, 1)
        return both.to(like.device, non_blocking=like.is_cuda).unbind()
