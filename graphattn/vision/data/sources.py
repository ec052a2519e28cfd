"""Choosing the reader for what `--data` names."""

from dataclasses import replace
from pathlib import Path

from graphattn.errors import InputError
from graphattn.vision.data.arrays import find_idx, read_idx, read_npz
from graphattn.vision.data.dataset import Dataset
from graphattn.vision.data.folders import read_folders
from graphattn.vision.data.listing import images_under
from graphattn.vision.data.named import FASHION_CLASSES, NAMED, download_named, find_named
from graphattn.vision.data.table import read_table

SAMPLE = "fashion-sample"
SAMPLE_FILE = Path(__file__).parent / "fashion_sample.npz"


def open_dataset(source: str | Path) -> Dataset:
    """Open a data set's name, class folders, a CSV, an `.npz` or a folder of IDX files.

    A folder of data wins over a name.
    """
    name = str(source).lower().replace("_", "-").replace("cifar-", "cifar")
    path = Path(source).expanduser()
    if path.is_dir() and find_idx(path):
        if "fashion" in "".join(path.resolve().parts[-2:]).lower():  # the files carry no names
            note = f"Going by the name of {path}, its classes are Fashion-MNIST's."
            return replace(read_idx(path, FASHION_CLASSES), flip=False).noting(note)
        return read_idx(path)
    if name in (SAMPLE, *NAMED) and not (path.is_dir() and any(images_under(path))):
        if name == SAMPLE:
            return replace(read_npz(SAMPLE_FILE), source=SAMPLE, flip=False)
        return find_named(name) or download_named(name)

    if path.is_dir():
        return read_folders(path)
    if not path.exists():
        names = ", ".join([SAMPLE, *NAMED])
        raise InputError(f"there is no file or folder {path}; the data sets by name are {names}")
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_table(path)
    raise InputError(f"{path} is not a folder, a .csv or an .npz; unpack or convert it first")
