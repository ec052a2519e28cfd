"""Ending a training early, between two steps."""

import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Self


class Stopped(Exception):
    """The training ended before its last epoch, and `folder` holds its last good state.

    Attributes:
        signal: The signal that asked for it, or 0 after a non-finite loss or a failed save.
        resumable: Whether resuming can get further.
        lead: Whether this is the first of the training's processes.
    """

    def __init__(
        self, message: str, folder: Path, signal: int = 0, resumable: bool = True, lead: bool = True
    ) -> None:
        super().__init__(message)
        self.folder, self.signal, self.resumable, self.lead = folder, signal, resumable, lead


class StopRequest:
    """While entered, Ctrl-C and SIGTERM only set `signal`. A second Ctrl-C interrupts at once."""

    def __init__(self, patient: bool = False) -> None:
        """`patient` ignores a second Ctrl-C, which a launcher may merely have passed on."""
        self.signal = 0
        self._patient = patient
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT and not self._patient:
            raise KeyboardInterrupt
        self.signal = number
