"""The files of a comparison: its plan, a run folder for each variant and seed, and the results."""

import json
import re
import zlib
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from graphattn.errors import InputError
from graphattn.support.files import write_atomically
from graphattn.support.locking import lock_folder
from graphattn.vision.compare.plan import Entry, Plan
from graphattn.vision.training.storage.folder import RunFolder, default_folders

FORMAT = 1


@dataclass(frozen=True)
class Trial:
    """The training of one variant with one seed."""

    entry: Entry
    seed: int
    path: Path

    def __str__(self) -> str:
        return f"{self.entry.name}, seed {self.seed}"

    @property
    def divergence(self) -> Path:
        """The note that a training leaves when its loss is no longer finite."""
        return self.path / "diverged.txt"

    @property
    def done(self) -> bool:
        return self.divergence.exists() or self.top1() is not None

    def top1(self) -> float | None:
        """The last epoch's accuracy: the best epoch's would favour the noisier variant."""
        try:
            last = json.loads(RunFolder(self.path).metrics.read_text().splitlines()[-1])
        except (FileNotFoundError, IndexError, ValueError):  # a resume writes the file again
            return None
        return float(last["val_top1"]) if last["epoch"] == self.entry.settings["epochs"] else None


class ComparisonFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.plan = self.path / "comparison.json"
        self.costs = self.path / "speed.json"

    def trial(self, entry: Entry, seed: int) -> Trial:
        # The checksum keeps apart names that differ only in case or punctuation.
        words = "-".join(re.findall(r"[a-z0-9]+", entry.name.lower()))[:40] or "variant"
        name = f"{words}-{zlib.crc32(ascii(entry.name).encode()):08x}"
        return Trial(entry, seed, self.path / name / f"seed-{seed}")

    def read_plan(self) -> Plan:
        if not self.plan.is_file():
            raise InputError(f"{self.path} is not a comparison: it has no {self.plan.name}")
        try:
            stored = json.loads(self.plan.read_bytes())
            if stored["format"] <= FORMAT:
                return TypeAdapter(Plan).validate_python(stored)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.plan} is damaged; restore it from a copy") from error
        raise InputError(f"{self.plan} is from a newer version; upgrade graphattn")

    def adopt(self, plan: Plan) -> None:
        """Begin `plan` here, or go on with it. It may add variants and seeds, and removes none."""
        if self.plan.exists():
            earlier = self.read_plan()
            dropped = [name for name in earlier.names if name not in plan.names]
            if reason := plan.conflict(earlier) or (dropped and f"a variant {dropped[0]!r}"):
                raise InputError(
                    f"{self.path} holds a comparison with {reason}; choose another --output, "
                    "or continue that one with --resume"
                )
            seeds = tuple(dict.fromkeys(earlier.seeds + plan.seeds))
            plan = replace(plan, seeds=seeds, contents=earlier.contents | plan.contents)
        write_json(self.plan, {"format": FORMAT, **asdict(plan)})

    def lock(self, until: ExitStack) -> None:
        empty = self.path.is_dir() and all(file.name[0] == "." for file in self.path.iterdir())
        if self.path.exists() and not (self.plan.exists() or empty):
            raise InputError(f"{self.path} holds something else; choose another --output")
        lock_folder(self.path, "comparison", until)


def folder_for(plan: Plan) -> ComparisonFolder:
    """The first default folder that holds these variants or is free."""

    def suits(folder: ComparisonFolder) -> bool:
        with suppress(InputError):
            earlier = folder.read_plan()
            return earlier.names == plan.names and not plan.conflict(earlier)
        return not folder.path.exists()

    return next(filter(suits, map(ComparisonFolder, default_folders("compare"))))


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode())
