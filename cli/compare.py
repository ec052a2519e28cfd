"""`graphattn compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from graphattn.cli.console import quoted, show, show_table, tell
from graphattn.cli.heap import keep_freed_memory
from graphattn.cli.options import Backend, Device, Workers, given_settings
from graphattn.errors import InputError


def command(
    variants: Annotated[
        list[str] | None,
        Argument(
            help="What to compare, the baseline first: patterns, default, full (ordinary "
            "attention), or attention options such as op=gcn,readout=mean.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[
        Path | None, Option(help="A TOML file of shared settings and variants; flags win.")
    ] = None,
    model: Annotated[str | None, Option(help="The preset that all variants share.")] = None,
    data: Annotated[str | None, Option(help="As for `graphattn train`.")] = None,
    epochs: Annotated[int | None, Option(help="The epochs of each run.")] = None,
    seeds: Annotated[
        str | None, Option(help="How many (3 by default), or a list such as 4,5,6.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any shared setting, as lr=0.001. Repeatable."),
    ] = None,
    jobs: Annotated[int, Option(help="Runs to train at once, sharing the threads.")] = 1,
    measure: Annotated[
        bool | None,
        Option(help="Measure speed and memory again, or not at all. By default, once."),
    ] = None,
    backend: Backend = None,
    device: Device = None,
    workers: Workers = None,
    output: Annotated[
        Path | None, Option(help="The comparison's folder. By default, one under runs/.")
    ] = None,
    resume: Annotated[Path | None, Option(help="Continue this comparison.")] = None,
) -> None:
    """Train kinds of attention under one backbone, recipe and set of seeds, and compare them."""
    from graphattn.vision import compare
    from graphattn.vision.compare.report import FILES, table
    from graphattn.vision.training import Stopped
    from graphattn.vision.training.progress import reporter

    flags = {"model.name": model, "data": data, "epochs": epochs, "seeds": _seeds(seeds)}
    flags |= {"backend": backend, "device": device, "workers": workers}
    changes = given_settings(flags, settings)
    words = list(variants or ())
    if words and not config and words[0].lower().endswith(".toml"):
        config = Path(words.pop(0))
    if resume and (words or config or output):
        raise InputError(
            "--resume takes no variants, --config or --output; to add a variant, repeat the first "
            "command with it and with --output"
        )

    keep_freed_memory()
    try:
        with reporter() as progress:
            how: dict[str, Any] = {"jobs": jobs, "measure": measure, "reporter": progress}
            if resume:
                summary = compare.resume(resume, changes, **how)
            else:
                chosen = compare.load_comparison(config, words, changes, reporter=progress)
                summary = compare.compare(chosen, output, **how)
    except Stopped as stop:
        again = quoted(stop.folder) + (f" --jobs {jobs}" if jobs > 1 else "")
        again += {None: "", True: " --measure", False: " --no-measure"}[measure]
        tell(f"{stop}\nContinue with:\n  graphattn compare --resume {again}")
        raise typer.Exit(128 + stop.signal if stop.signal else 1) from None
    show(f"{summary.title}\n")
    show_table(*table(summary))
    show("\n".join(("", *summary.notes)))
    tell(f"Saved in {summary.folder}: {', '.join(FILES)}")


def _seeds(text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    try:
        return [int(part) for part in text.split(",") if part] if "," in text else int(text)
    except ValueError:
        raise InputError(f"--seeds is a count or a list such as 4,5,6, got {text!r}") from None
