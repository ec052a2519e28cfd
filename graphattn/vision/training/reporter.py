"""How a training tells its caller what it is doing."""

from typing import Any


class Reporter:
    """Says nothing. Override what you want to hear. Of several processes, only the first calls."""

    def note(self, text: str) -> None:
        """Something the user should know: a choice made for them, or a skipped image."""

    def step(self, epoch: int, epochs: int, step: int, steps: int, loss: float) -> None:
        """A step has ended. Both counts start at 1, and `loss` is the epoch's mean so far."""

    def epoch(self, metrics: dict[str, Any], epochs: int, seconds: float) -> None:
        """An epoch has been validated and saved. `metrics` is its line of `metrics.jsonl`."""
