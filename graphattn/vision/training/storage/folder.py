"""The files of a run, and the lock that keeps a second training out."""

import itertools
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import tomli_w
from torch import Tensor

from graphattn.errors import InputError
from graphattn.support.files import PARTIAL, write_atomically
from graphattn.support.locking import lock_folder
from graphattn.vision.models.archive import read_archive, write_archive
from graphattn.vision.models.store import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    MODEL_FILE,
    SPLIT_FILE,
    is_run,
)
from graphattn.vision.training.settings.config import Config
from graphattn.vision.training.settings.files import load_config

Checkpoint = tuple[dict[str, Any], dict[str, Tensor]]


class RunFolder:
    """A run's files. The checkpoint is the truth: metrics and curves are redrawn from it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / CONFIG_FILE
        self.model = self.path / MODEL_FILE
        self.checkpoint = self.path / CHECKPOINT_FILE
        self.split = self.path / SPLIT_FILE
        self.metrics = self.path / METRICS_FILE
        self.curves = self.path / "curves.png"

    def check_unused(self) -> None:
        """Refuse a folder with anything in it, but for what a start cut short has left."""
        if self.config.exists():
            raise InputError(
                f"{self.path} already holds a run; continue it with --resume, "
                "or choose another --output"
            )
        if self.path.exists() and not (
            self.path.is_dir() and all(map(_litter, self.path.iterdir()))
        ):
            raise InputError(
                f"{self.path} exists and is not an empty folder; choose another --output"
            )

    def create(self, config: Config, until: ExitStack) -> None:
        """Begin a run here, and hold its lock."""
        lock_folder(self.path, "training", until)
        self.check_unused()
        self.write_config(config)

    def read_config(self, changes: Mapping[str, Any] | None = None) -> Config:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.config.name}")
        return load_config(self.config, changes)

    def write_config(self, config: Config) -> None:
        write_atomically(self.config, tomli_w.dumps(config.to_dict()).encode())

    def read_checkpoint(self) -> Checkpoint | None:
        """None if the run was cut short before it saved anything."""
        if self.checkpoint.exists():
            return read_archive(self.checkpoint, "checkpoint")
        if self.model.exists():
            raise InputError(
                f"{self.path} has no {self.checkpoint.name} to resume from; "
                "to train its model further, use --finetune"
            )
        return None

    def data_checksum(self) -> int | None:
        """That of the task which the run began with, unless the checkpoint is gone."""
        checkpoint = self.read_checkpoint() if self.checkpoint.exists() else None
        return checkpoint[0]["data_checksum"] if checkpoint else None

    def has_model(self) -> bool:
        """Whether the model file is there, and whole."""
        try:
            read_archive(self.model, "model")
        except InputError:
            return False
        return True

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        write_archive(self.checkpoint, "checkpoint", *checkpoint)

    def write_metrics(self, history: Sequence[Mapping[str, Any]]) -> None:
        write_atomically(
            self.metrics, "".join(f"{json.dumps(line)}\n" for line in history).encode()
        )


def run_of(run: str | Path) -> RunFolder | None:
    """The run that a folder or model file is part of. None for a model file on its own."""
    path = Path(run).expanduser()
    folder = RunFolder(path if path.is_dir() else path.parent)
    return folder if path.exists() and is_run(folder.path) else None


def model_checksum(run: str | None) -> int | None:
    """Tells one model from another at the same path. None where there is none."""
    if run is None:
        return None
    path = Path(run).expanduser()
    file = path / MODEL_FILE if path.is_dir() else path
    return zlib.crc32(file.read_bytes()) if file.is_file() else None


def _litter(path: Path) -> bool:
    return path.name in (".lock", ".DS_Store") or path.name.endswith(PARTIAL)


def default_folders(name: str) -> Iterator[Path]:
    """`runs/NAME`, `runs/NAME-2`, `runs/NAME-3`…"""
    name = re.sub(r"[^\w.]+", "-", name)
    return (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))


def fresh_folder(model: str) -> Path:
    """Make the first default folder that is free."""
    Path("runs").mkdir(exist_ok=True)
    for path in default_folders(model):
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
