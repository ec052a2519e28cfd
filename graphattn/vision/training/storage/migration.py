"""Runs from before a run recorded the epoch that it keeps, as they would be written now.

Such a run knew an image of a torch `Dataset` by what the transform made of it under the seed of its
index, or by that as bytes. Its second digest was its first plus its row.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphattn.errors import InputError
from graphattn.support.randomness import generators_kept, seed_all
from graphattn.vision.data import Dataset
from graphattn.vision.data.collection import digest, digests
from graphattn.vision.data.scanning import read_item
from graphattn.vision.data.sources import TORCH_DATASET
from graphattn.vision.data.torch_datasets import TorchData
from graphattn.vision.images.scale import UNIT, Scales, to_bytes
from graphattn.vision.training.storage.provenance import Provenance
from graphattn.vision.training.storage.records import epoch_to_keep


def migrate(header: dict[str, Any], past: Provenance | None, dataset: Dataset) -> Provenance | None:
    """Bring `header` up to date in place, and give the run's record of `dataset`."""
    progress, source = header["progress"], header["config"]["data"]
    if "kept" in progress:
        return past
    progress["kept"] = epoch_to_keep(progress["history"], "validation")  # on any split
    if not (past and isinstance(dataset, TorchData) and source.startswith(TORCH_DATASET)):
        return past

    checksum = zlib.crc32(digests(values.tobytes() for values in _as_then(dataset)).tobytes())
    if source != f"{TORCH_DATASET}{checksum:08x}":
        raise InputError("the Dataset is not the one that this run began with")
    header["data_checksum"] = None  # it was of images as bytes, and has just been checked
    scales = header["preprocessing"]["scales"]
    if not scales[1] and (extremes := _extremes(dataset)):
        scales[1] = extremes[-1].tolist()
    if not _is_early(past):
        return past
    splits = {
        name: dataset.splits["train" if past.drawn else name].ids[ids[:, 1] - ids[:, 0]]
        for name, ids in past.splits.items()
    }
    seen = np.union1d(past.seen, splits["train"])
    return replace(past, source=dataset.source, splits=splits, seen=seen)


def seen_as_then(
    past: Provenance, dataset: Dataset, scales: Scales
) -> tuple[Provenance, list[str]]:
    """`past` with today's digests of the images of `dataset` that it has seen, and any doubt."""
    if not (isinstance(dataset, TorchData) and _is_early(past)):
        return past, []
    count = sum(map(len, past.splits.values()))
    # Images that were appended since may have moved the extremes.
    extremes = [] if scales.floating else _extremes(dataset, count)

    def forms(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
        yield values
        if scale := scales.of(values):
            yield to_bytes(values, scale)
        for black, white in (each[:, : values.shape[2]] for each in extremes):
            yield to_bytes(((values - black) / np.maximum(white - black, 1e-30)).clip(0, 1), UNIT)

    known = {*past.seen.tolist()}
    seen = [any(digest(f.tobytes()) in known for f in forms(each)) for each in _as_then(dataset)]
    contents = np.concatenate([images.ids[:, 0] for images in dataset.splits.values()])[seen]
    trained = len(past.splits["train"])
    doubt = (
        f"Warning: {len(contents):,} of an earlier run's {trained:,} training images are "
        "recognised. It knew them by its Dataset's extreme values, so if those have changed, "
        "others may be here too, and flatter the score."
    )
    doubts = [doubt] if extremes and len(contents) < trained else []
    return replace(past, seen=np.union1d(past.seen, contents)), doubts


def _is_early(past: Provenance) -> bool:
    rows = np.diff(np.concatenate([*past.splits.values()]))
    return past.source.startswith(TORCH_DATASET) and bool(((rows >= 0) & (rows < 2**32)).all())


def _as_then(dataset: TorchData) -> Iterator[NDArray[Any]]:
    with generators_kept():
        for origin in dataset.origins:
            for index in range(len(origin)):
                seed_all(index)
                yield read_item(origin, index)[0]


def _extremes(dataset: TorchData, first: int | None = None) -> list[NDArray[Any]]:
    """Each channel's least and most float, which were black and white: of the `first`, and all."""
    floats = (values for values in _as_then(dataset) if values.dtype.kind == "f")
    spans = [[values.min((0, 1)), values.max((0, 1))] for values in floats]
    parts = (spans[:first], spans) if spans else ()
    return [np.stack([np.min(part, (0, 1)), np.max(part, (0, 1))]) for part in parts]
