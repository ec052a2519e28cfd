"""Using a trained run: on labelled data, and on single files."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from graphattn.core.tensors.devices import pick_device
from graphattn.errors import InputError, check_choice, check_count
from graphattn.vision.data import Dataset, open_dataset
from graphattn.vision.data.dataset import SPLITS, listed, plain_number
from graphattn.vision.data.listing import images_under
from graphattn.vision.images.reading import UnreadableImage
from graphattn.vision.models.classifier import ImageClassifier
from graphattn.vision.models.store import load_classifier
from graphattn.vision.training.learning.scoring import Scorer, Scores
from graphattn.vision.training.machine.world import World
from graphattn.vision.training.preparation.task import recall, warn_of_overlap
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.storage.folder import run_of

_BATCH_IMAGES, _BATCH_PIXELS = 64, 2**22  # `predict` takes as many at a time as both allow


class Prediction(NamedTuple):
    """The likeliest class of one image. `path` is as it was given."""

    path: str
    label: str
    probability: float


def evaluate(
    run: str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    batch_size: int = 64,
    backend: str = "auto",
    device: str = "auto",
    workers: int | None = None,
    reporter: Reporter | None = None,
) -> Scores:
    """Score a run's model on labelled images, whose classes are matched to its own by name.

    By default they are the run's own, divided as they were then.
    """
    reporter = reporter or Reporter()
    world = World(pick_device(device))
    classifier = load_classifier(run, backend=backend)
    classifier.model.to(world.device)
    dataset, split = _choose(run, data, split, classifier)
    if classes is not None:
        dataset = dataset.named(classes)
    elif all(_numbers(dataset.classes)) and not any(_numbers(classifier.classes)):
        raise InputError(
            f"{dataset.source} has only numbers for its classes, and the model has the names "
            f"{listed(classifier.classes)}; give --classes with the names of 0, 1, 2… in order"
        )
    images = dataset.relabelled(split, classifier.classes, "the model")
    part = "all" if len(dataset.splits) == 1 else f"the {split} split"
    for note in (*dataset.notes, f"Evaluating on {part} of {dataset.source}."):
        reporter.note(note)

    scorer = Scorer(classifier, images, world, check_count("batch_size", batch_size), workers)
    scores = scorer.score()
    assert scores is not None  # nothing asks it to give up
    for problem in scores.skipped:
        reporter.note(f"Skipped: {problem}")
    return scores


def _numbers(classes: Sequence[str]) -> list[bool]:
    return [plain_number(name).isdecimal() for name in classes]


def _choose(
    run: str | Path, data: str | Path | None, asked: str | None, classifier: ImageClassifier
) -> tuple[Dataset, str]:
    """The data, divided as the run divided it if it is the run's, and the split to score."""
    folder = run_of(run)
    began_with = folder.read_config().data if folder else None
    if not (data := data or began_with):
        raise InputError(f"{run} does not say what it was trained on; give --data")
    known_as = classifier.classes if str(Path(data).resolve()) == began_with else ()
    dataset = open_dataset(data, known_as).for_model(classifier.preprocessing)
    past, doubts = recall(run, dataset)
    own = past is not None and past.is_of(dataset)
    if past and own:
        dataset = past.divide(dataset.noting(*past.changes(dataset)))
    split = asked or next(name for name in ("val", "test", "train") if name in dataset.splits)
    split = SPLITS.get(split.lower(), split)
    check_choice("split", split, dataset.splits)
    if past and not (asked and split == "train"):
        if own:
            dataset = past.without_leaks(dataset, split, "the run")
        trained = past.trained_on(dataset, split)
        doubts += warn_of_overlap(trained, "images", "the run")
        names = dataset.splits[split].ids[~trained, 1]
        if namesakes := np.isin(names, past.splits["train"][:, 1]).sum():
            doubts.append(
                f"{namesakes:,} of the images have the names of training images but other bytes. "
                "If they are edited copies, they flatter the score."
            )
    return dataset.noting(*doubts), split


@torch.no_grad()
def predict(
    run: str | Path, files: Iterable[str | Path], *, backend: str = "auto", device: str = "auto"
) -> tuple[list[Prediction], list[str]]:
    """A prediction for each readable image in the files or folders, and a message for the rest."""
    place = pick_device(device)
    classifier = load_classifier(run, backend=backend)
    model = classifier.model.to(place)
    view = classifier.preprocessing
    paths, problems = [], []
    for given in map(str, files):
        found = list(images_under(given)) if Path(given).is_dir() else [given]
        paths += found
        if not found:
            problems.append(f"{given} has no images")

    predictions: list[Prediction] = []
    step = max(1, min(_BATCH_IMAGES, _BATCH_PIXELS // (view.size[0] * view.size[1])))
    for start in range(0, len(paths), step):
        readable, inputs = [], []
        for path in paths[start : start + step]:
            try:
                inputs.append(view.read(path))
                readable.append(path)
            except UnreadableImage as error:
                problems.append(str(error))
        if readable:
            probabilities, labels = model(torch.cat(inputs).to(place)).softmax(1).max(1)
            names = [classifier.classes[label] for label in labels.tolist()]
            predictions += map(Prediction, readable, names, probabilities.tolist())
    return predictions, problems
