"""Whether this process was forked, in which case OpenMP's threads are gone."""

import os

forked = False


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
