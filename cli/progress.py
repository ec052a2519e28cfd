"""Training progress: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from graphattn.cli.console import printable, tell
from graphattn.training import Reporter

SECONDS_BETWEEN_LINES = 30


class Lines(Reporter):
    """A line for each epoch, and now and then one within a long epoch."""

    def __init__(self) -> None:
        self.last_line = time.monotonic()

    def note(self, text: str) -> None:
        tell(text)
        self.last_line = time.monotonic()

    def step(self, epoch: int, epochs: int, step: int, steps: int, loss: float) -> None:
        if time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self.note(f"epoch {epoch}/{epochs}  step {step}/{steps}  loss {loss:.4f}")

    def epoch(self, metrics: dict[str, Any], epochs: int, seconds: float) -> None:
        skipped = f"  skipped {metrics['skipped']}" if metrics["skipped"] else ""
        self.note(
            f"epoch {metrics['epoch']}/{epochs}  train loss {metrics['train_loss']:.4f}  "
            f"val loss {metrics['val_loss']:.4f}  top-1 {metrics['val_top1']:.2f}%  "
            f"{seconds:.1f} s{skipped}"
        )


class Bar(Lines):
    """The same lines, above a bar over the whole training."""

    def __init__(self, bar: Progress) -> None:
        super().__init__()
        self.bar = bar
        self.task = bar.add_task("", visible=False)

    def note(self, text: str) -> None:
        self.bar.console.out(printable(text), highlight=False)

    def step(self, epoch: int, epochs: int, step: int, steps: int, loss: float) -> None:
        self.bar.update(
            self.task,
            description=f"epoch {epoch}/{epochs}  loss {loss:.4f}",
            completed=(epoch - 1) * steps + step,
            total=epochs * steps,
            visible=True,
        )
        self.bar.start()


@contextmanager
def reporter() -> Iterator[Reporter]:
    """The reporter that suits stderr."""
    if not sys.stderr.isatty():
        yield Lines()
        return
    bar = Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    try:
        yield Bar(bar)
    finally:
        if bar.live.is_started:
            bar.stop()
