"""From a decoded image to a model's input."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from graphattn.errors import InputError, check_choice, check_count, counted
from graphattn.vision.images.colour import LUMA
from graphattn.vision.images.memory import Picture, as_array, as_picture
from graphattn.vision.images.reading import Decoded, UnreadableImage, read_image
from graphattn.vision.images.scale import BYTE, UNIT, UNRECORDED, Scales, to_bytes

REMEDY = "preprocessing={'mean': …, 'std': …}"
FRAMING = ("crop", "resize", "stretch", "cropped")  # the fields that say how an image is cut
_ALWAYS_STORED = ("size", "mean", "std", "crop", "scales")


@dataclass(frozen=True)
class Preprocessing:
    """Cut out the centre, resize it to `size`, and normalise each channel.

    Attributes:
        size: The model's input as (height, width).
        mean: Per channel, for pixels scaled to 0–1. One value means grey, three mean RGB.
        std: Likewise.
        crop: The share, by side, that is kept of the largest centred box of the input's shape.
        scales: What is black and white in images that are not bytes, if they are read as bytes.
        floats: What floats are. `pixels` run from 0 to 1. `normalised` ones have been through
            `mean` and `std` already. `raw` numbers are standardised in their own units, which
            bytes do not have.
        resize: `bicubic`, or another of Pillow's filters.
        stretch: Whether the whole image is squeezed into the input's shape.
        bgr: Whether the model takes the channels in reverse order.
        shown: Whether files are turned upright and into sRGB, which a Dataset may not have done.
        cropped: Images in memory of this size come from a Dataset that has made the crop.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    scales: Scales = Scales()  # noqa: RUF009 (a tuple)
    floats: str = "pixels"
    resize: str = "bicubic"
    stretch: bool = False
    bgr: bool = False
    shown: bool = True
    cropped: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_choice("kind of floats", self.floats, ("pixels", "normalised", "raw"))
        check_choice("resize", self.resize, [each.name.lower() for each in Image.Resampling])

    @classmethod
    def from_dict(cls, steps: Mapping[str, Any]) -> Self:
        """Only `size` is needed. One number serves both sides, or all `channels`."""
        for key in steps:
            check_choice("preprocessing step", key, [*(f.name for f in fields(cls)), "channels"])
        if "size" not in steps:
            raise InputError("this model does not state its input: give preprocessing={'size': …}")
        try:
            mean, std = np.broadcast_arrays(steps.get("mean", 0.0), steps.get("std", 1.0))
            channels = steps.get("channels", mean.size if mean.ndim else 3)
            mean, std = np.broadcast_to(np.array([mean, std], float).reshape(2, -1), (2, channels))
            height, width = np.broadcast_to(steps["size"], 2).tolist()
            crop = float(steps.get("crop", 1))
            scales = Scales.from_data(steps.get("scales", ()))
            cropped = tuple(steps.get("cropped") or ()) or None
            if not (channels and np.isfinite([mean, std]).all() and std.all() and 0 < crop <= 1):
                raise ValueError
        except (ValueError, TypeError):
            raise InputError(
                "preprocessing takes a size, a mean and a std other than 0 for each channel, and "
                f"a crop up to 1, got {dict(steps)}"
            ) from None
        return cls(
            size=(check_count("size", height), check_count("size", width)),
            mean=tuple(mean.tolist()),
            std=tuple(std.tolist()),
            crop=crop,
            scales=scales,
            cropped=cropped,
            **{
                key: steps[key]
                for key in ("floats", "resize", "stretch", "bgr", "shown")
                if key in steps
            },
        )

    @classmethod
    def from_stored(cls, steps: Mapping[str, Any]) -> Self:
        return cls.from_dict({"scales": UNRECORDED, **steps})

    def to_stored(self) -> dict[str, Any]:
        """Without later fields that have their defaults, so that earlier releases can read it."""
        kept = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return {name: getattr(self, name) for name in (*_ALWAYS_STORED, *kept)}

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def mode(self) -> str | None:
        """The channels as Pillow names them, if it has a name for them."""
        return {1: "L", 3: "RGB"}.get(self.channels)

    def decode(self, path: str | Path) -> Decoded:
        """A file, at a scale that loses no detail of the model's input."""
        return read_image(path, 2 * max(self.size), self.shown)

    def read(self, path: str | Path | Picture) -> Tensor:
        """A file, or an image in memory, as a `(1, channels, height, width)` input."""
        if isinstance(path, str | os.PathLike):
            image = self.interpret(self.decode(path), str(path))
            return self.normalize(torch.tensor(self.fit(image))[None])
        if isinstance(path, Image.Image) and not self.shown:
            path = np.asarray(path.convert("RGB"))
        image = self.interpret(as_array(path))
        return self.normalize(torch.tensor(self.fit(image, in_memory=True))[None])

    def interpret(self, image: Decoded, name: str = "the image") -> Decoded:
        """Bytes, which `normalize` will finish, or else float32 that is normalised already."""
        bands = len(image.getbands()) if isinstance(image, Image.Image) else image.shape[-1]
        if bands != self.channels and {bands, self.channels} != {1, 3}:
            raise InputError(
                f"{name} has {counted(bands, 'band')}, and the model takes {self.channels}"
            )
        if not isinstance(image, Image.Image) and image.dtype != np.uint8:
            return self._from_numbers(image, name)
        if self.floats == "raw":
            raise InputError(
                f"{name} has 8-bit pixels, but the model learnt from other numbers, and the steps "
                f"from pixels to those are not known. Give such numbers, or state the steps as "
                f"{REMEDY} in ga.train or ga.save"
            )
        return image

    def _from_numbers(self, values: NDArray[Any], name: str) -> NDArray[Any]:
        floating, scale = values.dtype.kind == "f", self.scales.of(values)
        if not scale and self.floats != "raw" and not floating:
            if values.dtype == np.uint16:
                return self._standardized(values / np.float32(65535))
            scale = BYTE
        bounds = scale or (UNIT if self.floats == "pixels" else None)
        if bounds and not bounds.holds(values):
            raise UnreadableImage(
                f"cannot read {name}: its values run from {values.min():g} to {values.max():g}, "
                f"but the model takes pixels from {bounds}"
            )
        if scale:
            return to_bytes(values, scale)
        if self.floats == "normalised":
            return self._with_channels(values).astype(np.float32)
        return self._standardized(values)

    def _standardized(self, values: NDArray[Any]) -> NDArray[np.float32]:
        mean, std = np.array([self.mean, self.std], np.result_type(values, np.float32))
        standardized: NDArray[Any] = (self._with_channels(values) - mean) / std
        return (standardized[..., ::-1] if self.bgr else standardized).astype(np.float32)

    def _with_channels(self, values: NDArray[Any]) -> NDArray[Any]:
        if values.shape[-1] > self.channels:
            return np.dot(values, LUMA)[..., None]  # type: ignore[no-any-return]
        return np.broadcast_to(values, (*values.shape[:-1], self.channels))

    def fit(self, image: Decoded, in_memory: bool = False) -> NDArray[Any]:
        """The part of an interpreted image that the model sees: `(height, width, channels)`."""
        if isinstance(image, Image.Image):
            return np.atleast_3d(np.asarray(self._resized(image.convert(self.mode), self.crop)))
        crop = 1 if in_memory and image.shape[:2] == self.cropped else self.crop
        if image.dtype == np.uint8 and self.mode:
            picture = as_picture(image).convert(self.mode)
            return np.atleast_3d(np.asarray(self._resized(picture, crop)))
        bands = map(Image.fromarray, rearrange(image, "h w c -> c h w"))
        return np.dstack([np.asarray(self._resized(band, crop)) for band in bands])

    def _resized(self, image: Image.Image, crop: float) -> Image.Image:
        height, width = (image.height, image.width) if self.stretch else self.size
        scale = crop * min(image.height / height, image.width / width)
        left = max(0, (image.width - scale * width) / 2)
        top = max(0, (image.height - scale * height) / 2)
        box = (left, top, image.width - left, image.height - top)
        return image.resize(self.size[::-1], Image.Resampling[self.resize.upper()], box)

    def normalize(self, images: Tensor) -> Tensor:
        """A batch of what `fit` gives, as `(batch, channels, height, width)` inputs."""
        planes = rearrange(images, "b h w c -> b c h w").contiguous()
        return planes if planes.is_floating_point() else self.standardize(planes / 255)

    def standardize(self, scaled: Tensor) -> Tensor:
        """Normalise `(batch, channels, height, width)` pixels that run from 0 to 1."""
        mean, std = self._statistics(scaled)
        inputs = (scaled - mean).div_(std)
        return inputs.flip(1) if self.bgr else inputs

    def restore(self, inputs: Tensor) -> Tensor:
        """The inverse of `standardize`."""
        mean, std = self._statistics(inputs)
        return (inputs.flip(1) if self.bgr else inputs) * std + mean

    def _statistics(self, like: Tensor) -> tuple[Tensor, ...]:
        both = torch.tensor([self.mean, self.std], dtype=like.dtype).view(2, -1, 1, 1)
        return both.to(like.device, non_blocking=like.is_cuda).unbind()
