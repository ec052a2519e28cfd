"""Labelled images, held in memory or left on the disk."""

import hashlib
import io
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from graphattn.vision.images.reading import read_image
from graphattn.vision.images.scale import Scales

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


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
        part = replace(self, items=self.items[rows], labels=self.labels[rows])
        if "ids" in vars(self):
            vars(part)["ids"] = self.ids[rows]
        return part

    @cached_property
    def ids(self) -> Indices:
        """Two digests for each image: of its content, and of its name. Runs store them."""
        return self._identify()

    def checksum(self) -> int:
        """Changes when an image is added, removed, moved or relabelled."""
        return zlib.crc32(np.ascontiguousarray(self.items).data, zlib.crc32(self.labels.tobytes()))

    @abstractmethod
    def _identify(self) -> Indices:
        """Compute `ids`."""

    @abstractmethod
    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        """One image, as `read_image` gives it."""


class ArrayImages(Images):
    """`items` is `(images, height, width, channels)` bytes."""

    def _identify(self) -> Indices:
        contents = digests(row.tobytes() for row in self.items)
        # A row's number tells copies apart, but is no name that other pixels could keep.
        return np.stack([contents, contents + np.arange(len(self))], axis=1)

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        pixels = self.items[row]
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


@dataclass(frozen=True, eq=False)
class FileImages(Images):
    """`items` is encoded paths, relative to `root`."""

    root: Path
    scales: Scales = field(default_factory=Scales)

    def _identify(self) -> Indices:
        return np.stack([digests(map(self._content, self.items)), digests(self.items)], axis=1)

    def _content(self, name: bytes) -> bytes:
        """What stands for a file's bytes. Missing and empty files are not copies of each other."""
        path = os.path.join(bytes(self.root), name)  # noqa: PTH118 (Path is slow for millions)
        with suppress(OSError, ValueError), io.FileIO(path) as file:
            digest = hashlib.sha256()
            while block := file.read(2**16):
                digest.update(block)
            return digest.digest() if file.tell() else name
        return name

    def open(self, row: int, at_least: int | None = None) -> Image.Image:
        return read_image(self.root / os.fsdecode(self.items[row]), at_least, self.scales)


def digests(contents: Iterable[bytes]) -> Indices:
    """64 bits for each, the same on every machine."""
    heads = (hashlib.sha256(content).digest()[:8] for content in contents)
    return np.fromiter((int.from_bytes(head, signed=True) for head in heads), np.int64)


def pack_paths(paths: Iterable[str]) -> NDArray[np.bytes_]:
    """Paths as `FileImages` holds them."""
    return np.array([os.fsencode(path) for path in paths], dtype=np.bytes_)
