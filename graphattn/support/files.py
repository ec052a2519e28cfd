"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
from pathlib import Path

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content` in one step, once all of it is on the disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        reason = f"cannot write {path} ({error.strerror or error})"
        raise OSError(f"{reason}; any earlier version is untouched") from error
    finally:
        if partial.exists():
            partial.unlink()
