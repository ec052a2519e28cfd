"""From a decoded image to a model's input."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from graphattn.images.reading import read_image


@dataclass(frozen=True)
class Preprocessing:
    """Cut out the centre, resize it bicubically to `size`, and normalise each channel.

    Attributes:
        size: The model's input as (height, width).
        mean: Per channel, for pixels scaled to 0–1. One value means grey, three mean RGB.
        std: Likewise.
        crop: The share, by side, that is kept of the largest centred box of the input's shape.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0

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
        return (scaled - mean) / std

    def restore(self, inputs: Tensor) -> Tensor:
        """The inverse of `standardize`."""
        mean, std = self._statistics(inputs)
        return inputs * std + mean

    def read(self, path: str | Path) -> Tensor:
        """An image file as a `(1, channels, height, width)` input."""
        image = self.fit(read_image(path, self.decode_size))
        return self.normalize(torch.tensor(np.atleast_3d(np.asarray(image)))[None])

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_tensor(self.mean).view(-1, 1, 1), like.new_tensor(self.std).view(-1, 1, 1)
