"""Training from Python. The command is a caller of this."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from graphattn.errors import InputError
from graphattn.vision.data.torch_datasets import read_torch_datasets
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.training import progress, runs
from graphattn.vision.training.preparation.resolve import as_stored
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.files import flatten, load_config
from graphattn.vision.training.storage.folder import RunFolder
from graphattn.vision.training.storage.outcome import Outcome

# The command's flags that are not named as their settings are.
_FLAGS = {"pattern": "model.pattern", "graph": "model.graph", "teacher": "distill.teacher"}


def train(
    model: str | Mapping[str, Any] | nn.Module | None = None,
    data: Any = None,
    output: str | Path | None = None,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
    config: str | Path | None = None,
    resume: str | Path | bool | None = None,
    reporter: Reporter | None = None,
    **settings: Any,
) -> Outcome:
    """Train an image classifier, as `graphattn train` does.

    Signal handlers, the number of threads and the random state are left as they were found.

    Args:
        model: A name as `--model` takes it, a dict of `name` and options, or an `nn.Module` from
            images to logits, which is trained in place.
        data: What `--data` takes, a torch `Dataset` of (image, label), or a pair of them for
            training and validation. Images are PIL images, arrays or tensors.
        output: A new or empty folder. By default, a new one under `runs/`.
        classes: The names of a `Dataset`'s labels. By default its `classes`, or the labels.
        preprocessing: The steps from a file to the model's input, as in `save`, where neither the
            `Dataset`'s transform nor the module declares them.
        config: A TOML file of settings, which the arguments override.
        resume: A run to continue, or `True` to continue `output` if it has begun. Give a `Dataset`
            or a module of your own again.
        reporter: Hears the progress, which is then not shown. `ga.training.Reporter()` is silent.
        **settings: Any setting or flag, such as `epochs=5`, `pattern="cross"`, `recipe="gha"` or
            `augment={"flip": True}`.

    Returns:
        An object with `model` (the kept epoch's, as `load` gives it), `history` (each epoch's
            metrics), `best` (that epoch's) and `folder`.

    Raises:
        InputError: The settings, the data or the folder cannot be used.
        Stopped: Ctrl-C, SIGTERM, a non-finite loss, a lack of memory or a failed save ended it.

    Examples:
        >>> import graphattn as ga
        >>> outcome = ga.train("pat_nano", my_dataset, "runs/mine", epochs=5)  # doctest: +SKIP
        >>> outcome.best["val_top1"], outcome.model.classes  # doctest: +SKIP
    """
    module = model if isinstance(model, nn.Module) else None
    if not (module is not None or isinstance(model, str | Mapping | None)):
        raise InputError(f"model is a name or an nn.Module, got {model!r}")
    named = isinstance(data, str | os.PathLike | None)
    if not isinstance(preprocessing, Preprocessing | Mapping | None):
        raise InputError(
            f"preprocessing is a dict such as {{'mean': …, 'std': …}}, got {preprocessing!r:.80}"
        )
    if named and classes is not None:
        raise InputError("classes names a Dataset's labels; files and arrays bring their own")
    settings |= {"model": model if module is None else None, "data": data if named else None}
    changes = flatten({_FLAGS.get(k, k): v for k, v in settings.items() if v is not None})
    if resume is True:
        if output is None:
            raise InputError("resume=True continues output, so give that too")
        resume = output if RunFolder(output).config.exists() else None
    elif resume and (config or output):
        flag = "--config" if config else "--output"
        raise InputError(f"{flag} contradicts --resume: a run keeps its settings and its folder")

    with ExitStack() as stack:
        reporter = reporter or stack.enter_context(progress.reporter())
        dataset = None if named else read_torch_datasets(data, classes)
        steps = asdict(preprocessing) if isinstance(preprocessing, Preprocessing) else preprocessing
        given = runs.Given(module, dataset, steps)
        if resume:
            if config or "recipe" in changes:
                whole = load_config(config, changes, reporter=reporter)
                changes = flatten(whole.model_dump(exclude_unset=True))
            outcome = runs.resume(resume, as_stored(changes), reporter=reporter, given=given)
        else:
            chosen = load_config(config, changes, reporter=reporter)
            outcome = runs.train(chosen, output, reporter=reporter, given=given)
    if module is not None:
        outcome = replace(outcome, module=module)
        if outcome.lead:
            outcome.model.eval()  # asking for it gives the caller's module the kept epoch's weights
    return outcome
