"""What the steps of `gpu_check.py` run on, what they find, and the report of it."""

import json
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Machine(NamedTuple):
    name: str
    backend: str
    jobs: int
    rehearsal: bool = False
    dtype: str = "bfloat16"
    batch: int = 1

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def flags(self) -> list[str]:
        return ["--device", self.device, "--backend", self.backend]


@dataclass
class Result:
    verdict: str
    """`ok`, `FAILED` or `NOT RUN`."""
    reason: str
    paths: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    goals: list[str] = field(default_factory=list)
    figures: Any = None


class Report:
    """Prints each result as it comes, and adds it to the files in `folder`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lock = folder, threading.Lock()
        self.results: dict[str, Result] = {}

    def say(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        self._append("report.txt", "\n".join(lines))

    def add(self, name: str, result: Result, seconds: float, log: str) -> None:
        lines = [*(f"ran {path}" for path in result.paths), *result.notes, *result.goals]
        if result.verdict == "FAILED":
            lines += [f"| {line}" for line in log.splitlines()[-15:]]
        with self.lock:
            self.results[name] = result
            self.say(f"{_line(name, result)} ({seconds:.0f} s)", *(" " * 9 + s for s in lines))
            record = {"step": name, "seconds": round(seconds, 1), **asdict(result)}
            self._append("results.jsonl", json.dumps(record))
            self._append("log.txt", f"==== {name}\n{log}")

    def close(self) -> int:
        """Sum up, and give the exit code."""
        results = self.results.values()
        others = [_line(name, each) for name, each in self.results.items() if each.verdict != "ok"]
        goals = [goal for each in results for goal in each.goals]
        passed = f"{len(results) - len(others)} of {len(results)} steps passed"
        self.say("", *goals, *others, f"{passed}. The reports are in {self.folder}")
        return int(bool(others))

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            print(text, file=file)


def _line(name: str, result: Result) -> str:
    return f"{result.verdict:9}{name}: {result.reason}"
