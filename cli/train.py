"""`graphattn train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from graphattn.cli.console import quoted, show, tell
from graphattn.cli.heap import keep_freed_memory
from graphattn.cli.options import Backend, Device, Workers, given_settings
from graphattn.errors import check_choice

if TYPE_CHECKING:
    from graphattn.vision.training import Outcome


def command(
    model: Annotated[
        str | None, Option(help="A preset (see `graphattn models`), timm/NAME or hf/OWNER/NAME.")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            help="Class folders, a .csv, an .npz, a folder of IDX files, or mnist, fashion-mnist, "
            "cifar10, cifar100. By default, the shipped sample, or the data of --finetune."
        ),
    ] = None,
    pattern: Annotated[
        str | None, Option(help="A pattern's name, a text file or file.py:object.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the training images.")] = None,
    batch_size: Annotated[int | None, Option(help="Images a step, over all processes.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    img_size: Annotated[str | None, Option(help="A side, or HEIGHTxWIDTH, in pixels.")] = None,
    seed: Annotated[int | None, Option(help="Decides weights, order and augmentation.")] = None,
    recipe: Annotated[
        str | None, Option(help="A paper's settings: gha, gha-imagenet or pat.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings; flags win.")] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, such as model.op=gcn. Repeatable."),
    ] = None,
    finetune: Annotated[str | None, Option(help="Start from this run's weights.")] = None,
    teacher: Annotated[str | None, Option(help="Distil from this run or timm/NAME.")] = None,
    backend: Backend = None,
    device: Device = None,
    workers: Workers = None,
    output: Annotated[
        Path | None, Option(help="A new folder for the run. By default, one under runs/.")
    ] = None,
    resume: Annotated[Path | None, Option(help="Continue this run.")] = None,
    pretrained: Annotated[
        bool, Option("--pretrained", help="Start from the model's published weights.")
    ] = False,
    freeze: Annotated[
        bool, Option("--freeze", help="Train only the classifier on top of those weights.")
    ] = False,
) -> None:
    """Train an image classifier. With no options: gha_nano on a sample of Fashion-MNIST."""
    from graphattn.vision import training
    from graphattn.vision.training.api import train

    flags = {
        "recipe": recipe,
        "model.name": model,
        "model.pattern": pattern,
        "data": data,
        "epochs": epochs,
        "batch_size": batch_size,
        "lr": lr,
        "img_size": img_size,
        "seed": seed,
        "finetune": finetune,
        "pretrained": pretrained or None,
        "freeze": freeze or None,
        "distill.teacher": teacher,
        "backend": backend,
        "device": device,
        "workers": workers,
    }
    changes = given_settings(flags, settings)
    no_settings = {"output", "config", "resume", "classes", "preprocessing", "reporter"}
    for name in changes.keys() & no_settings:
        check_choice("setting", name, training.Config.model_fields)
    keep_freed_memory()
    try:
        outcome = train(output=output, config=config, resume=resume, **changes)
    except training.Stopped as stop:
        if stop.lead:
            tell(stop)
            if stop.resumable:
                start = "torchrun … -m graphattn" if "LOCAL_RANK" in os.environ else "graphattn"
                tell(f"Continue with:\n  {start} train --resume {quoted(stop.folder)}")
        raise typer.Exit(128 + stop.signal if stop.signal else 1) from None
    if outcome.lead:
        _summarise(outcome)


def _summarise(outcome: "Outcome") -> None:
    best, run = outcome.best, quoted(outcome.folder)
    title = "Top-1" if outcome.split == "test" else "Best top-1"
    show(
        f"{title}: {best['val_top1']:.2f}% on {best['val_count']:,} {outcome.split} images, "
        f"at epoch {best['epoch']} of {len(outcome.history)}. Saved in {outcome.folder}"
    )
    tell(
        "\nTry next:\n"
        f"  graphattn eval {run}\n"
        f"  graphattn predict {run} picture.jpg\n"
        f"  graphattn explain {run} picture.jpg\n"
        "  graphattn train --pattern octagon\n"
        "  graphattn train --data your/class/folders"
    )
