"""`graphattn explain`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphattn.cli.console import show, show_json, show_table, tell
from graphattn.cli.options import Json, Run, in_run
from graphattn.errors import InputError, by


def command(
    run: Run,
    image: Annotated[Path, Argument(help="An image file.")],
    layer: Annotated[int, Option(help="The attention layer, from 0; -1 is the last.")] = 0,
    patch: Annotated[
        str | None, Option(help="ROW,COLUMN on that layer's grid, from 0. By default, the centre.")
    ] = None,
    head: Annotated[
        int | None, Option(help="One head, from 0. By default, the mean of all.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(help="A .png, .svg, .pdf or .jpg file. By default, explain.png in the run."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw whom a patch hears, and how strongly, over the image and as a matrix."""
    place = None if patch is None else _parse_patch(patch)
    picture = output or in_run(run, "explain.png")
    if picture.exists() and image.exists() and picture.samefile(image):
        raise InputError(f"the picture would replace the image {image}; choose another --output")

    from graphattn.vision.models.store import load_classifier
    from graphattn.vision.viz.explanation import STRONGEST, backdrop, draw_explanation
    from graphattn.vision.viz.neighbours import find_neighbours

    classifier = load_classifier(run)
    steps = classifier.preprocessing
    found = find_neighbours(classifier.model, steps.read(image), layer, place, head)
    draw_explanation(found, backdrop(image, steps), steps.size, picture)

    label, probability = classifier.classes[found.probabilities.argmax()], found.probabilities.max()
    ranked = found.ranked()
    if as_json:
        show_json(
            {
                "label": label,
                "probability": float(probability),
                "layer": found.layer,
                "head": found.head,
                "grid": found.weights.shape,
                "patch": found.patch,
                "neighbours": [{"patch": (r, c), "weight": weight} for r, c, weight in ranked],
            }
        )
    else:
        show(f"{image}: {label} ({probability:.1%})")
        show(
            f"In layer {found.layer}, patch {found.patch[0]},{found.patch[1]} hears "
            f"{len(ranked):,} of the {by(found.weights.shape)} patches.\n"
        )
        rows = [
            (rank, f"{row},{column}", f"{weight:.4f}")
            for rank, (row, column, weight) in enumerate(ranked[:STRONGEST], start=1)
        ]
        show_table(("rank", "patch", "weight"), rows, ">>>")
    tell(f"Picture: {picture}")


def _parse_patch(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[,x ]\s*(\d{1,9})\s*", text)):
        raise InputError(f"--patch takes a row and a column, such as 3,5; got {text!r}")
    return int(match[1]), int(match[2])
