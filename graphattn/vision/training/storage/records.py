"""The views of a run's history: `metrics.jsonl`, the curves and TensorBoard."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from graphattn.errors import InputError
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import Config
from graphattn.vision.training.storage.folder import RunFolder

SECONDS_BETWEEN_CURVES = 60


def check_tensorboard(config: Config) -> None:
    """Refuse before training what would fail after the first epoch."""
    if config.tensorboard and not find_spec("tensorboard"):
        raise InputError("tensorboard = true needs it: pip install 'graphattn[tensorboard]'")


def epoch_to_keep(history: Sequence[Mapping[str, Any]], split: str) -> int:
    """The one with the highest top-1, and then the lowest loss. Nothing is chosen on `test`."""
    if split == "test" or not history:
        return len(history)
    return int(max(history, key=lambda line: (line["val_top1"], -line["val_loss"]))["epoch"])


class Records:
    """Brings the views up to date with a history that has been saved."""

    def __init__(self, folder: RunFolder, config: Config, split: str, reporter: Reporter) -> None:
        self.reporter = reporter
        self.folder, self.config, self.split = folder, config, split
        self.drawn_at = time.monotonic()
        self.drawn = 0
        self.boarded = 0

    def update(self, history: Sequence[Mapping[str, Any]], kept: int, final: bool = False) -> None:
        with self._unless_held(needed=final):
            self.folder.write_metrics(history)
        if self.config.tensorboard and len(history) > self.boarded:
            self._board(history[self.boarded :])
            self.boarded = len(history)
        due = final or time.monotonic() - self.drawn_at > SECONDS_BETWEEN_CURVES
        if due and len(history) > self.drawn:
            from graphattn.vision.viz.curves import draw_curves

            with self._unless_held():
                draw_curves(history, history[kept - 1], self.split, self.folder.curves)
                self.drawn = len(history)
            self.drawn_at = time.monotonic()

    @contextmanager
    def _unless_held(self, needed: bool = False) -> Iterator[None]:
        """On Windows a viewer keeps its file from being replaced, which is no reason to stop."""
        try:
            yield
        except OSError as error:
            if needed or not isinstance(error.__cause__, PermissionError):
                raise
            self.reporter.note(f"Going on, but {error}. Close any program that has it open.")

    def _board(self, lines: Sequence[Mapping[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resume writes the whole history again, and `purge_step` hides the earlier copy.
        with SummaryWriter(self.folder.path / "tensorboard", purge_step=lines[0]["epoch"]) as board:
            for line in lines:
                for name in ("train_loss", "val_loss", "val_top1", "val_top5", "lr"):
                    if name in line:
                        board.add_scalar(name.replace("_", "/"), line[name], line["epoch"])
