"""Collects the commands and turns the errors a user can cause into one message."""

import importlib
import io
import sys
from collections.abc import Sequence

import typer

from graphattn.cli.console import tell
from graphattn.cli.spinning import spin_briefly
from graphattn.errors import InputError

# Modules of this package, in the order of `--help`. Each defines a function `command`, and `NAME`
# if the command is not named after the module. They import torch inside that function only.
COMMANDS = (
    "train",
    "evaluate",
    "predict",
    "pattern",
    "explain",
    "compare",
    "export",
    "bench",
    "models",
    "doctor",
)


def build_app() -> typer.Typer:
    """The application with every command added."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def describe() -> None:
        """Attention as a graph: write a pattern, see it, train it."""

    for name in COMMANDS:
        module = importlib.import_module(f"graphattn.cli.{name}")
        app.command(getattr(module, "NAME", name))(module.command)
    return app


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line and exit: with 2 after a user's mistake, 1 after a system error."""
    spin_briefly()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name the terminal cannot encode
    try:
        build_app()(args, prog_name="graphattn")
    except (InputError, OSError) as error:
        tell(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
