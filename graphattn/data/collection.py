"""Labelled images, held in memory or left on the disk."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from graphattn.images.reading import read_image

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Images(ABC):
    """One row of `items` and one label an image.

    Both are flat arrays, not Python objects, so that forked workers share them.
    """

    items: NDArray[Any]
    labels: Indices

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, rows: Indices) -> Self:
        return replace(self, items=self.items[rows], labels=self.labels[rows])

    def checksum(self) -> int:
        """Changes when an image is added, removed, moved or relabelled."""
        return zlib.crc32(np.ascontiguousarray(self.items).data, zlib.crc32(self.labels.tobytes()))

    @abstractmethod
    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        """One image, as `read_image` gives it."""


class ArrayImages(Images):
    """`items` is `(images, height, width, channels)` bytes."""

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        pixels = self.items[row]
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


@dataclass(frozen=True, eq=False)
class FileImages(Images):
    """`items` is encoded paths, relative to `root`."""

    root: Path

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        return read_image(self.root / os.fsdecode(self.items[row]), at_least)


def pack_paths(paths: Iterable[str]) -> NDArray[np.bytes_]:
    """Paths as `FileImages` holds them."""
    return np.array([os.fsencode(path) for path in paths], dtype=np.bytes_)
