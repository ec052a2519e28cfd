"""Keeping a second process out of a folder."""

from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from graphattn.errors import InputError

# The loader processes of a killed training hold its lock until they notice, within five seconds.
LOCK_SECONDS = 8.0


def lock_folder(path: Path, user: str, until: ExitStack) -> None:
    """Make the folder and keep another `user` out, `until` that closes or the process ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {path}: {error.strerror}") from None
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise InputError(f"another {user} is using {path}; stop it first") from None
    until.callback(lock.release)
