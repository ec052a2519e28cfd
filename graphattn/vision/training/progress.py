"""Training progress: a bar on a terminal, a counter in a notebook, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from graphattn.support.printing import printable
from graphattn.vision.training.reporter import Reporter

SECONDS_BETWEEN_LINES = 30
SECONDS_BETWEEN_UPDATES = 0.5


def _position(epoch: int, epochs: int, step: int, steps: int, loss: float) -> str:
    return f"epoch {epoch}/{epochs}  step {step}/{steps}  loss {loss:.4f}"


class Lines(Reporter):
    """A line for each epoch, and now and then one within a long epoch."""

    def __init__(self) -> None:
        self.last_line = time.monotonic()

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)
        self.last_line = time.monotonic()

    def step(self, epoch: int, epochs: int, step: int, steps: int, loss: float) -> None:
        if time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self.note(_position(epoch, epochs, step, steps, loss))

    def epoch(self, metrics: dict[str, Any], epochs: int, seconds: float) -> None:
        skipped = f"  skipped {metrics['skipped']}" if metrics["skipped"] else ""
        self.note(
            f"epoch {metrics['epoch']}/{epochs}  train loss {metrics['train_loss']:.4f}  "
            f"val loss {metrics['val_loss']:.4f}  top-1 {metrics['val_top1']:.2f}%  "
            f"{seconds:.1f} s{skipped}"
        )


class Cell(Lines):
    """The same lines in a notebook's cell, and below them one that is rewritten in place."""

    width = 0

    def note(self, text: str) -> None:
        self._rewrite(printable(text), "\n")

    def step(self, epoch: int, epochs: int, step: int, steps: int, loss: float) -> None:
        if time.monotonic() - self.last_line > SECONDS_BETWEEN_UPDATES:
            self._rewrite(_position(epoch, epochs, step, steps, loss), "\r")

    def _rewrite(self, line: str, end: str) -> None:
        print(line.ljust(self.width), end=end, flush=True)  # a notebook paints stderr red
        self.width, self.last_line = len(line) * (end == "\r"), time.monotonic()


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
    """The reporter that suits where the program runs."""
    if "ipykernel" in sys.modules:
        yield Cell()
        return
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
