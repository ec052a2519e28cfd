"""Choosing the reader for what `--data` names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphattn.errors import InputError
from graphattn.vision.data.arrays import find_idx, read_npz
from graphattn.vision.data.dataset import Dataset
from graphattn.vision.data.folders import read_folders
from graphattn.vision.data.listing import images_under
from graphattn.vision.data.named import NAMED, download_named, find_named, read_idx_folder
from graphattn.vision.data.table import read_table

TORCH_DATASET = "torch Dataset "  # and a checksum, as a run names one
SAMPLE = "fashion-sample"
SAMPLE_FILE = Path(__file__).parent / "fashion_sample.npz"


def open_dataset(source: str | Path, known_as: Sequence[str] = ()) -> Dataset:
    """Open a data set's name, class folders, a CSV, an `.npz` or a folder of IDX files.

    A folder of data wins over a name. `known_as` are the classes of a run that began with it.
    """
    if str(source).startswith(TORCH_DATASET):
        raise InputError(
            "the run was trained on a torch Dataset, which no file holds; give --data, "
            "or in Python give the Dataset again"
        )
    name = str(source).lower().replace("_", "-").replace("cifar-", "cifar")
    path = Path(source).expanduser()
    if path.is_dir() and find_idx(path):
        return read_idx_folder(path, known_as)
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
