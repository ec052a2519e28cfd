"""Reading a torchvision transform as the steps from a file to the tensor that it makes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_CONVERSIONS = {
    *("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage", "ToPILImage"),
    *("ToPureTensor", "ConvertImageDtype", "RGB", "Identity"),
}
# Beside those whose names begin with "Random".
_AUGMENTATIONS = {
    *("ColorJitter", "GaussianBlur", "GaussianNoise", "ElasticTransform"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
}


@dataclass
class Steps:
    """What a transform does to a file, leaving out its augmentations.

    Attributes:
        known: Fields of `Preprocessing`.
        complete: Whether those say all of it.
        random: Whether it has an augmentation.
    """

    known: dict[str, Any] = field(default_factory=dict)
    complete: bool = True
    random: bool = False


def read_transform(transform: Any) -> Steps:
    """Classes of torchvision, v1 or v2, and of timm are read. Others make it incomplete."""
    steps = Steps()
    resized: tuple[int, ...] = ()
    for name, step in _flattened(transform):
        if name == "Normalize" and "mean" not in steps.known:
            steps.known |= {key: np.ravel(getattr(step, key)).tolist() for key in ("mean", "std")}
        elif name == "Resize" and not (resized or getattr(step, "max_size", None)):
            resized = tuple(np.ravel(step.size).tolist())
            steps.known |= {"stretch": len(resized) == 2, "resize": _filter(step.interpolation)}
        elif name in ("CenterCrop", "RandomCrop") and not getattr(step, "padding", None):
            crop = _share(tuple(step.size), resized)
            steps.complete &= crop is not None and "crop" not in steps.known
            steps.known |= {"crop": crop, "cropped": tuple(step.size)} if crop else {}
            steps.random |= name == "RandomCrop"
        elif name.startswith("Random") or name in _AUGMENTATIONS:
            steps.complete &= getattr(step, "p", None) != 1
            steps.random = True
        else:
            steps.complete &= (
                name in _CONVERSIONS
                or (name == "ToDtype" and step.scale)
                or (name == "Grayscale" and step.num_output_channels == 1)
            )
    return steps


def _flattened(transform: Any) -> Iterator[tuple[str, Any]]:
    """Each step with the name of its class, which is empty for another library's."""
    kind = type(transform)
    name = kind.__name__ if kind.__module__.startswith(("torch", "timm.")) else ""
    if name in ("Compose", "Sequential"):
        for step in getattr(transform, "transforms", transform):
            yield from _flattened(step)
    elif name == "ImageClassification":  # what torchvision's `weights.transforms()` gives
        from torchvision import transforms

        yield "Resize", transforms.Resize(transform.resize_size, transform.interpolation)
        yield "CenterCrop", transforms.CenterCrop(transform.crop_size)
        yield "Normalize", transform
    else:
        yield name, transform


def _filter(interpolation: Any) -> str:
    return str(getattr(interpolation, "value", interpolation)).removesuffix("-exact")


def _share(crop: tuple[int, ...], resized: tuple[int, ...]) -> float | None:
    """The share of each side that a crop keeps, unless that depends on the file's size."""
    if not resized or (len(resized) == 1 and crop[0] != crop[1]):
        return None
    height, width = crop[0] / resized[0], crop[1] / resized[-1]
    return height if height <= 1 and math.isclose(height, width, rel_tol=0.01) else None
