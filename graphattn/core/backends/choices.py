"""Which path each call took, for users who ask, and a note when a large call takes a slow one."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from typing import NamedTuple

_log = logging.getLogger("graphattn")


class Choice(NamedTuple):
    backend: str
    path: str
    passed_over: dict[str, str]

    def __str__(self) -> str:
        reasons = "".join(f"; not {name}: {why}" for name, why in self.passed_over.items())
        return f"{self.path} on {self.backend}{reasons}"


class _Records(threading.local):
    def __init__(self) -> None:
        self.open: list[list[Choice]] = []


_records = _Records()


@contextlib.contextmanager
def record_paths() -> Iterator[list[Choice]]:
    """Collect, for each call of a primitive in this thread, the path that it took.

    An entry has the `backend`, the `path` (the graph's form, the primitive and the kind of score),
    and `passed_over`, which says why each faster back end did not take it. Compiled code is not
    recorded.

    Examples:
        >>> import torch, graphattn as ga
        >>> layer = ga.GraphAttention(32, heads=2, graph="octagon").double()
        >>> with ga.record_paths() as taken:
        ...     y = layer(torch.randn(1, 5, 9, 32).double())
        >>> taken[0].backend, taken[0].path
        ('torch', 'tiles/softmax_sum/dot')
        >>> list(taken[0].passed_over)
        ['numba']
    """
    taken: list[Choice] = []
    _records.open.append(taken)
    try:
        yield taken
    finally:
        _records.open.pop()


def recording() -> bool:
    return bool(_records.open)


def note(choice: Choice, slow: bool) -> None:
    for taken in _records.open:
        taken.append(choice)
    if slow:
        _say_once(f"graphattn: a large call takes a slow path: {choice}")
    elif choice.passed_over:
        _log.debug("auto runs %s", choice)


@functools.cache
def _say_once(message: str) -> None:
    _log.warning(message)
