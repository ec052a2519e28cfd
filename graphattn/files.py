"""Keeping files whole: atomic writes, and a lock for a folder."""

import os
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from graphattn.errors import InputError

PARTIAL = ".partial"
# The loader processes of a killed training hold its lock until they notice, within five seconds.
LOCK_SECONDS = 8.0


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


def lock_folder(path: Path, user: str) -> BaseFileLock:
    """Make the folder and keep another `user` out, until released or until the process ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {path}: {error.strerror}") from None
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise InputError(f"another {user} is using {path}; stop it first") from None
    return lock
