"""Using a trained run: on labelled data, and on single files."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from graphattn.data import Dataset, open_dataset
from graphattn.data.dataset import SPLITS
from graphattn.data.folders import images_under
from graphattn.errors import InputError, check_choice, check_count
from graphattn.images.reading import UnreadableImage
from graphattn.models.store import load_classifier
from graphattn.training.reporter import Reporter
from graphattn.training.run_folder import RunFolder
from graphattn.training.scoring import Scorer, Scores
from graphattn.training.task import with_validation
from graphattn.training.world import World, pick_device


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
    batch_size: int = 64,
    backend: str = "auto",
    device: str = "auto",
    workers: int | None = None,
    reporter: Reporter | None = None,
) -> Scores:
    """Score a run's model on labelled images, whose classes are matched to its own by name.

    Args:
        run: A run folder, or its `model.safetensors`.
        data: As for training. By default the run's own, divided as it was then.
        split: `train`, `val` or `test`. By default `val`, else `test`, else everything.
    """
    reporter = reporter or Reporter()
    world = World(pick_device(device))
    classifier = load_classifier(run, backend=backend)
    classifier.model.to(world.device)
    dataset = _open(Path(run).expanduser(), data)
    split = split or next(name for name in ("val", "test", "train") if name in dataset.splits)
    split = SPLITS.get(split.lower(), split)
    check_choice("split", split, dataset.splits)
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


def _open(run: Path, data: str | Path | None) -> Dataset:
    folder = RunFolder(run if run.is_dir() else run.parent)
    if not (folder.config.exists() and folder.metrics.exists()):  # a model file on its own
        if data is None:
            raise InputError(f"{run} does not say what it was trained on; give --data")
        return open_dataset(data)
    config = folder.read_config()
    dataset = open_dataset(config.data if data is None else data)
    own = data is None or dataset.source == config.data
    return with_validation(dataset, config) if own else dataset


@torch.no_grad()
def predict(
    run: str | Path, files: Iterable[str | Path], *, backend: str = "auto", device: str = "auto"
) -> tuple[list[Prediction], list[str]]:
    """A prediction for each readable image, and a message for each of the others.

    Args:
        run: A run folder, or its `model.safetensors`.
        files: Images, or folders to search for them.
    """
    place = pick_device(device)
    classifier = load_classifier(run, backend=backend)
    model = classifier.model.to(place)
    predictions, problems = [], []
    for given in map(str, files):
        paths = list(images_under(given)) if Path(given).is_dir() else [given]
        if not paths:
            problems.append(f"{given} has no images")
        for path in paths:
            try:
                inputs = classifier.preprocessing.read(path)
            except UnreadableImage as error:
                problems.append(str(error))
                continue
            probability, label = model(inputs.to(place))[0].softmax(0).max(0)
            predictions.append(Prediction(path, classifier.classes[label], probability.item()))
    return predictions, problems
