"""Checkpoints from before a run recorded the epoch that it keeps, as they would be written now."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from graphattn.errors import InputError
from graphattn.support.randomness import generators_kept, seed_all
from graphattn.vision.data import Dataset
from graphattn.vision.data.collection import digest
from graphattn.vision.data.scanning import read_item
from graphattn.vision.data.torch_datasets import SOURCE, TorchData
from graphattn.vision.training.storage.provenance import Provenance
from graphattn.vision.training.storage.records import epoch_to_keep


def migrate(header: dict[str, Any], past: Provenance | None, dataset: Dataset) -> Provenance | None:
    """Bring `header` up to date in place, and give the run's record of `dataset`."""
    progress = header["progress"]
    if "kept" in progress:
        return past
    progress["kept"] = epoch_to_keep(progress["history"], "validation")  # on any split
    if not (
        past and isinstance(dataset, TorchData) and header["config"]["data"].startswith(SOURCE)
    ):
        return past

    source, extremes = _as_it_was_read(dataset)
    if source != header["config"]["data"]:
        raise InputError("the Dataset is not the one that this run began with")
    header["data_checksum"] = None  # it was of images as bytes, and has just been checked
    scales = header["preprocessing"]["scales"]
    scales[1] = scales[1] or extremes
    if (
        past.source == dataset.source
        and np.isin(past.splits["train"], dataset.splits["train"].ids).all()
    ):
        return past
    # An image's second digest was its first plus its row.
    splits = {
        name: dataset.splits["train" if past.drawn else name].ids[ids[:, 1] - ids[:, 0]]
        for name, ids in past.splits.items()
    }
    return replace(
        past, source=dataset.source, splits=splits, seen=np.union1d(past.seen, splits["train"])
    )


def _as_it_was_read(dataset: TorchData) -> tuple[str, list[Any] | None]:
    """Its name in the run, and each channel's extreme floats, which were black and white."""
    digests, lows, highs = [], [], []
    with generators_kept():
        for origin in dataset.origins:
            for index in range(len(origin)):
                seed_all(index)
                values = read_item(origin, index)[0]
                digests.append(digest(values.tobytes()))
                if values.dtype.kind == "f":
                    lows.append(values.min((0, 1)))
                    highs.append(values.max((0, 1)))
    source = f"{SOURCE}{zlib.crc32(np.array(digests, np.int64).tobytes()):08x}"
    return source, [np.min(lows, 0).tolist(), np.max(highs, 0).tolist()] if lows else None
