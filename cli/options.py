"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
