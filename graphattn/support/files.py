"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
import sys
import time
from pathlib import Path

PARTIAL = ".partial"
PATIENCE = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0)  # seconds between tries


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content` in one step, once all of it is on the disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        reason = f"cannot write {path} ({error.strerror or error})"
        raise OSError(f"{reason}; any earlier version is untouched") from error
    finally:
        if partial.exists():
            partial.unlink()


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while another program has `path` open, as scanners briefly do."""
    for pause in (*(PATIENCE if sys.platform == "win32" else ()), None):
        try:
            partial.replace(path)
            return
        except PermissionError:
            if pause is None:
                raise
            time.sleep(pause)
