"""`graphattn predict`."""

from typing import Annotated

import typer

from graphattn.cli.console import show_json, show_table, tell
from graphattn.cli.options import Backend, Device, Json, Run


def command(
    run: Run,
    files: Annotated[list[str], typer.Argument(help="Images, or folders of them.")],
    backend: Backend = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Name the class of each image."""
    from graphattn.vision.training import predict

    found, unreadable = predict(run, files, backend=backend or "auto", device=device or "auto")
    if as_json:
        show_json([prediction._asdict() for prediction in found])
    elif found:
        rows = [(path, label, f"{probability:.1%}") for path, label, probability in found]
        show_table(("image", "label", "probability"), rows, "<<>")
    for problem in unreadable:
        tell(f"error: {problem}")
    if unreadable:
        raise typer.Exit(2)
