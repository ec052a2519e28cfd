"""Arguments and options that several commands take, and reading them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from graphattn.errors import InputError

Run = Annotated[Path, typer.Argument(help="A run folder, or its model.safetensors.")]
Backend = Annotated[
    str | None, typer.Option(help="The attention back end. By default, the fastest that can run.")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N or mps. By default, the best present.")
]
Workers = Annotated[
    int | None, typer.Option(min=0, help="Processes that read images. By default, as needed.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_grid(text: str) -> tuple[int, ...]:
    """The sizes of `--grid`, as many as were typed."""
    if not re.fullmatch(r"\d{1,9}(\s*[x×, ]\s*\d{1,9})*", text.strip().lower()):
        raise InputError(f"--grid takes sizes such as 56 or 28x40, got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def given_settings(flags: Mapping[str, Any], assignments: list[str] | None) -> dict[str, Any]:
    """The flags that were given, joined with the assignments of `--set`."""
    from graphattn.vision.training.settings.files import parse_assignment

    changes = {key: value for key, value in flags.items() if value is not None}
    for key, value in map(parse_assignment, assignments or ()):
        if changes.setdefault(key, value) != value:
            raise InputError(f"{key} is given twice, as {changes[key]!r} and as {value!r}")
    return changes


def in_run(run: Path, name: str) -> Path:
    """The file `name` in a run folder, or beside a model file."""
    run = run.expanduser()
    return (run if run.is_dir() else run.parent) / name
