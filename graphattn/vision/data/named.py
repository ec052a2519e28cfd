"""The well-known data sets: a local copy if there is one, else torchvision's download."""

import os
import socket
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from graphattn.errors import InputError
from graphattn.vision.data.arrays import find_idx, from_arrays, read_idx
from graphattn.vision.data.collection import digest
from graphattn.vision.data.dataset import Dataset

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# The `digest` of the published training labels and test labels, as bytes.
FASHION_LABELS = {0x657FBD221BFC9F41, 0x3D0E6C6EA990B53B}
SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian's packages put them


@dataclass(frozen=True)
class Named:
    """A data set that `torchvision.datasets` has under the name `loader`."""

    loader: str
    flip: bool
    idx: bool
    classes: tuple[str, ...] = ()

    def torchvision(self) -> Any:
        from torchvision import datasets

        return getattr(datasets, self.loader)


NAMED = {
    "mnist": Named("MNIST", flip=False, idx=True),
    # Its shoes all point one way, so mirroring only slows learning.
    "fashion-mnist": Named("FashionMNIST", flip=False, idx=True, classes=FASHION_CLASSES),
    "cifar10": Named("CIFAR10", flip=True, idx=False),
    "cifar100": Named("CIFAR100", flip=True, idx=False),
}


def data_home() -> Path:
    """Where downloads go."""
    return Path(os.environ.get("GRAPHATTN_DATA") or "~/.cache/graphattn").expanduser()


def find_named(name: str) -> Dataset | None:
    """A copy on this machine, in torchvision's layout or in a folder of that name."""
    entry = NAMED[name]
    for root in (data_home(), Path("data"), Path(), SYSTEM_FOLDER):
        for folder in (root / name, root / entry.loader / "raw" if entry.idx else root):
            if dataset := (_read_idx if entry.idx else _read_cifar)(entry, folder):
                return replace(dataset, source=name, flip=entry.flip)
    return None


def read_idx_folder(folder: Path, known_as: Sequence[str]) -> Dataset:
    """IDX files name no classes. They get Fashion-MNIST's by their labels, or from their run."""
    dataset = read_idx(folder)
    labels = {digest(each.labels.astype(np.uint8).tobytes()) for each in dataset.splits.values()}
    is_fashion = known_as[0] in FASHION_CLASSES if known_as else labels <= FASHION_LABELS
    return replace(dataset.named(FASHION_CLASSES), flip=False) if is_fashion else dataset


def _read_idx(entry: Named, folder: Path) -> Dataset | None:
    complete = sum(map(len, find_idx(folder).values())) == 4
    return read_idx_folder(folder, entry.classes) if complete else None


def _read_cifar(entry: Named, folder: Path) -> Dataset | None:
    loader = entry.torchvision()
    archive = folder / loader.filename
    if not archive.is_file() and not (folder / loader.base_folder).is_dir():
        return None
    from torchvision.datasets.utils import check_integrity

    # The batches are pickles; torchvision opens only those that have the published checksum.
    unpack = not (folder / loader.base_folder).is_dir()
    try:
        if unpack and not check_integrity(archive, loader.tgz_md5):
            return None  # an interrupted download
        with redirect_stdout(sys.stderr):
            train, test = loader(folder, download=unpack), loader(folder, train=False)
    except RuntimeError:
        return None
    parts = {
        split: {"images": part.data, "labels": np.array(part.targets)}
        for split, part in (("train", train), ("test", test))
    }
    return from_arrays(str(folder), parts, train.classes)


def download_named(name: str) -> Dataset:
    """Download into `data_home()`, or say where to put the files."""
    entry, home = NAMED[name], data_home()
    loader = entry.torchvision()
    timeout = socket.getdefaulttimeout()
    problem = "the files are incomplete"
    try:
        home.mkdir(parents=True, exist_ok=True)
        socket.setdefaulttimeout(20)
        with FileLock(home / f".{name}.lock"), redirect_stdout(sys.stderr):
            loader(home, download=True)
    except (OSError, RuntimeError) as error:
        problem = " ".join(str(error).split())
    finally:
        socket.setdefaulttimeout(timeout)
    if dataset := find_named(name):
        return dataset
    if entry.idx:
        files = f"{', '.join(file for file, _ in loader.resources)} from {loader.mirrors[0]}"
    else:
        files = loader.url
    raise InputError(
        f"{name} is not on this machine and could not be downloaded ({problem}). "
        f"Put {files} in {home / name}"
    )
