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

from graphattn.vision.images.reading import (
    Decoded,
    Description,
    UnreadableImage,
    describe,
    read_image,
)

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Images(ABC):
    """One row of `items` and one label an image.

    Both are flat arrays, not Python objects, so that forked workers share them.
    """

    items: NDArray[Any]
    labels: Indices
    given_ids: Indices | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, rows: Indices) -> Self:
        ids = self.given_ids if self.given_ids is None else self.given_ids[rows]
        part = replace(self, items=self.items[rows], labels=self.labels[rows], given_ids=ids)
        if "ids" in vars(self):
            vars(part)["ids"] = self.ids[rows]
        return part

    @cached_property
    def ids(self) -> Indices:
        """Two digests for each image: of its content, and of its name. Runs store them."""
        return self._identify() if self.given_ids is None else self.given_ids

    @property
    def contents(self) -> Indices:
        """The digests that only a copy shares. A Dataset's image is named by its file's content."""
        return self.ids[:, :1] if self.given_ids is None else self.given_ids

    @property
    def varies(self) -> bool:
        """Whether opening an image twice may give other pixels."""
        return False

    def checksum(self) -> int:
        """Changes when an image is added, removed, moved or relabelled."""
        return zlib.crc32(np.ascontiguousarray(self.items).data, zlib.crc32(self.labels.tobytes()))

    def name(self, row: int) -> str:
        """One image, for a message."""
        return "an image"

    def _identify(self) -> Indices:
        raise NotImplementedError

    @abstractmethod
    def describe(self) -> set[Description]:
        """What all the readable images hold."""

    @abstractmethod
    def open(self, row: int, at_least: int | None = None) -> Decoded:
        """One image, as `read_image` gives it."""


class ArrayImages(Images):
    """`items` is `(images, height, width, bands)`."""

    def _identify(self) -> Indices:
        contents = digests(row.tobytes() for row in self.items)
        # A row's number tells copies apart, but is no name that other pixels could keep.
        return np.stack([contents, contents + np.arange(len(self))], axis=1)

    def describe(self) -> set[Description]:
        return {Description.of(self.items)}

    def open(self, row: int, at_least: int | None = None) -> Decoded:
        return np.asarray(self.items[row])


@dataclass(frozen=True, eq=False)
class FileImages(Images):
    """`items` is encoded paths, relative to `root`."""

    root: Path

    def _identify(self) -> Indices:
        contents = (file_content(self.name(row)) or name for row, name in enumerate(self.items))
        return np.stack([digests(contents), digests(self.items)], axis=1)

    def name(self, row: int) -> str:
        return os.path.join(self.root, os.fsdecode(self.items[row]))  # noqa: PTH118 (Path is slow)

    def describe(self) -> set[Description]:
        described = set()
        for row in range(len(self)):
            with suppress(UnreadableImage):  # it is named when a batch needs it
                described.add(describe(self.name(row)))
        return described

    def open(self, row: int, at_least: int | None = None) -> Decoded:
        return read_image(self.name(row), at_least)


def file_content(path: str) -> bytes | None:
    """What stands for a file's bytes. Missing and empty files are not copies of each other."""
    with suppress(OSError, ValueError), io.FileIO(path) as file:
        content = hashlib.sha256()
        while block := file.read(2**16):
            content.update(block)
        return content.digest() if file.tell() else None
    return None


def digest(content: bytes) -> int:
    """64 bits, the same on every machine."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def digests(contents: Iterable[bytes]) -> Indices:
    return np.fromiter(map(digest, contents), np.int64)


def pack_paths(paths: Iterable[str]) -> NDArray[np.bytes_]:
    """Paths as `FileImages` holds them."""
    return np.array([os.fsencode(path) for path in paths], dtype=np.bytes_)
