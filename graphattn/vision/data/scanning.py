"""One pass over a caller's torch `Dataset`."""

import bisect
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from graphattn.errors import InputError
from graphattn.support.randomness import seed_all
from graphattn.vision.data.collection import digest, file_content
from graphattn.vision.data.dataset import class_name
from graphattn.vision.data.transforms import Steps, read_transform
from graphattn.vision.images.memory import as_array
from graphattn.vision.images.reading import Description
from graphattn.vision.images.scale import byte_scale, to_bytes

HELD_BYTES = 2**30  # a split that is no larger, of one shape and never random, is read just once
TRIES = 4  # at getting the same image twice from a Dataset that shows no transform

Names = tuple[str, ...]
Call = tuple[Steps, Any, NDArray[Any], Any]  # a transform, its input, that as shown, and its result


class Scan:
    """Every item is read under the same seed, so that copies stay copies under a random step.

    Attributes:
        labels: For each item, the `classes` of the Dataset that it comes from, and its label.
        outputs: A digest of each image as it is given.
        ids: `Images.ids`: a digest of each image before the `transform`, and one of its file.
        fixed: Whether the Dataset is known to give the same images every time.
        held: Those images, if they are few enough and of one shape.
        steps: What the `transform` does, if there is one.
        shown: Whether the `transform` gets each image as a viewer shows it: upright and in sRGB.
        hidden: The classes of any Datasets within one of the caller's that has no `classes`.
        unrepeatable: An item that has randomness of its own, outside any `transform`.
    """

    def __init__(self, origin: Any) -> None:
        if not (hasattr(origin, "__len__") and hasattr(origin, "__getitem__") and len(origin)):
            raise InputError(
                "data is a name, a path, a Dataset of (image, label) with a length above 0, or a "
                f"pair of those, got a {type(origin).__name__}; of a DataLoader give its .dataset"
            )
        parts = list({id(part): part for part in _parts(origin)}.values())
        self.origin, self.fixed = origin, all(map(_is_fixed, parts))
        self.labels: list[tuple[Names, int | str]] = []
        self.outputs = np.empty(len(origin), np.int64)
        self.ids = np.empty((len(origin), 2), np.int64)
        self.described: set[Description] = set()
        self.held: list[NDArray[Any]] | None = [] if self.fixed else None
        self.steps: Steps | None = None
        self.unrepeatable: int | None = None
        self._names = {id(part): _names(part) for part in parts}
        self.hidden = {names for part in parts for names in _hidden_names(part)}
        self.shown = True
        self._calls: list[Call] = []
        with ExitStack() as undo:
            for part in parts:
                if callable(transform := getattr(part, "__dict__", {}).get("transform")):
                    undo.callback(setattr, part, "transform", transform)
                    part.transform = _Watched(transform, self._calls)
            for index in range(len(origin)):
                self._visit(index)

    def _visit(self, index: int) -> None:
        self._calls.clear()
        if not self.fixed:
            seed_all(0)
        values, label, given = read_item(self.origin, index)
        source = values
        if self._calls:
            steps, taken, source, result = self._calls[0]
            if isinstance(taken, Image.Image) and taken.mode == "RGB" and self.shown:
                self.shown = np.array_equal(source, np.asarray(taken))
            # Steps say it all only if they alone lead from bytes to the image, in every item.
            alone = len(self._calls) == 1 and source.dtype == np.uint8 and result is given
            self.steps = self.steps or Steps(steps.known)
            self.steps.complete &= alone and steps.complete and steps.known == self.steps.known
        elif not self.fixed:
            source = values = self._repeated(index, values)
        self.outputs[index] = digest(values.tobytes())
        scale = None if source.dtype == np.uint8 else byte_scale(source)
        content = digest((to_bytes(source, scale) if scale else source).tobytes())

        part, place = _source(self.origin, index)
        self.labels.append((self._names[id(part)], label))
        is_folder = type(part).__name__ in ("ImageFolder", "DatasetFolder")
        files = getattr(part, "samples", None) if is_folder else None
        file = file_content(files[place][0]) if files else None
        self.ids[index] = content, digest(file) if file else content ^ index
        self.described.add(Description.of(values))
        if self.held is not None:
            first = self.held[0] if self.held else values
            self.held.append(values.copy())
            alike = (values.shape, values.dtype) == (first.shape, first.dtype)
            if not alike or values.nbytes * len(self.origin) > HELD_BYTES:
                self.held = None

    def _repeated(self, index: int, values: NDArray[Any]) -> NDArray[Any]:
        """The image that comes twice, past any rare step that has a generator of its own."""
        seen = [values]
        while self.unrepeatable is None:
            seed_all(0)
            again = read_item(self.origin, index)[0]
            if any(np.array_equal(again, before) for before in seen):
                return again
            seen.append(again)
            self.unrepeatable = index if len(seen) == TRIES else None
        return values


class _Watched:
    """Stands in for a `transform`, and lists each image that goes in with what comes out."""

    def __init__(self, transform: Any, calls: list[Call]) -> None:
        self._transform, self._steps, self._calls = transform, read_transform(transform), calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        image = arguments[0] if arguments else keywords.get("image")
        try:
            before = as_array(image).copy()
        except InputError:  # it takes a path, or a whole sample
            return self._transform(*arguments, **keywords)
        after = self._transform(*arguments, **keywords)
        self._calls.append((self._steps, image, before, after))
        return after


def read_item(origin: Any, index: int) -> tuple[NDArray[Any], int | str, Any]:
    """The image as `(height, width, bands)`, its label, and the image as it was given."""
    item = origin[index]
    try:
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise InputError(f"it must be (image, label), got a {type(item).__name__}")
        image, label = item
        if isinstance(label, str):
            return as_array(image), class_name(label), image
        with suppress(TypeError):
            return as_array(image), operator.index(np.asarray(label).squeeze()[()]), image
        raise InputError(f"a label is a whole number or a name, got {label!r:.60}")
    except InputError as error:
        raise InputError(f"item {index} of the {type(origin).__name__}: {error}") from None


def _parts(origin: Any) -> Iterator[Any]:
    """A Dataset, and those that it is a subset or a concatenation of."""
    yield origin
    if isinstance(origin, Subset | ConcatDataset):
        for inner in [origin.dataset] if isinstance(origin, Subset) else origin.datasets:
            yield from _parts(inner)


def _source(origin: Any, index: int) -> tuple[Any, int]:
    """The innermost Dataset that an item comes from, and its index there."""
    if isinstance(origin, Subset):
        return _source(origin.dataset, int(origin.indices[index]))
    if isinstance(origin, ConcatDataset):
        starts = [0, *origin.cumulative_sizes]
        place = bisect.bisect_right(starts, index) - 1
        return _source(origin.datasets[place], index - starts[place])
    return origin, index


def _names(part: Any) -> Names:
    """The name of each label. A `target_transform` has given the labels other meanings."""
    classes, numbers = getattr(part, "classes", ()), getattr(part, "class_to_idx", None)
    if isinstance(numbers, dict):
        whole = {*numbers.values()} == {*range(len(numbers))}
        classes = sorted(numbers, key=numbers.__getitem__) if whole else ()
    listed = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    if not listed or getattr(part, "target_transform", None):
        return ()
    return tuple(class_name(str(name)) for name in classes)


def _hidden_names(part: Any) -> Iterator[Names]:
    if not (_names(part) or isinstance(part, Subset)):
        wrapped = [
            each for each in getattr(part, "__dict__", {}).values() if isinstance(each, Dataset)
        ]
        for inner in (inner for each in wrapped for inner in _parts(each)):
            yield from [names] if (names := _names(inner)) else _hidden_names(inner)


def _is_fixed(part: Any) -> bool:
    """Only its class can tell. No number of equal draws shows that the next is equal too."""
    if type(part) in (list, tuple, TensorDataset, Subset, ConcatDataset):
        return True
    makers = (type(part), getattr(part, "loader", type(part)))
    if not all(str(getattr(each, "__module__", "")).startswith("torchvision.") for each in makers):
        return False
    steps = read_transform(part.transform) if part.transform else Steps()
    return steps.complete and not steps.random
