"""`graphattn eval`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from graphattn.cli.console import show, show_json, show_table, tell
from graphattn.cli.options import Backend, Device, Json, Run, Workers, in_run
from graphattn.support.text import read_text

NAME = "eval"


def command(
    run: Run,
    data: Annotated[
        str | None, Option(help="Labelled images, as for train. By default, the run's own.")
    ] = None,
    split: Annotated[
        str | None, Option(help="train, val or test. By default val, else test, else everything.")
    ] = None,
    classes: Annotated[
        str | None,
        Option(help="Names for data that has only numbers: a,b,c or a file with one a line."),
    ] = None,
    confusion: Annotated[
        Path | None,
        Option(help="Where to draw the confusion matrix. By default, confusion.png in the run."),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Images at a time.")] = 64,
    backend: Backend = None,
    device: Device = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Measure a trained model's accuracy, overall and per class."""
    from graphattn.vision.training import evaluate
    from graphattn.vision.training.progress import Lines
    from graphattn.vision.viz.confusion import draw_confusion

    scores = evaluate(
        run,
        data,
        split=split,
        classes=None if classes is None else _names(classes),
        batch_size=batch_size,
        backend=backend or "auto",
        device=device or "auto",
        workers=workers,
        reporter=Lines(),
    )
    if as_json:
        show_json(scores.to_dict())
    else:
        rows = [(row["label"], row["count"], f"{row['top1']:.2f}%") for row in scores.per_class()]
        show_table(("class", "images", "top-1"), rows, "<>>")
        top5 = "" if scores.top5 is None else f", top-5 {scores.top5:.2f}%"
        skipped = f"; {len(scores.skipped):,} skipped" if scores.skipped else ""
        show(f"\ntop-1 {scores.top1:.2f}%{top5} on {scores.count:,} images{skipped}")

    picture = confusion or in_run(run, "confusion.png")
    try:
        draw_confusion(scores.labels, scores.predictions, scores.classes, picture)
    except OSError as error:
        if confusion:
            raise
        tell(f"No confusion matrix: {error}. Choose another place with --confusion.")
    else:
        tell(f"Confusion matrix: {picture}")


def _names(text: str) -> list[str]:
    in_file = os.path.isfile(text)  # noqa: PTH113 (unlike Path's, it takes any text)
    if not in_file:
        return text.split(",")
    return [line for line in read_text(Path(text)).splitlines() if line.strip()]
