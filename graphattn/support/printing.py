"""What reaches a terminal: users' text as text, and none of other libraries' chatter."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Control characters but the line feed, marks that reverse the text, and undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_HUSHING = threading.RLock()


def printable(text: object) -> str:
    """`text` with whatever a terminal would obey written as an escape, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


@contextmanager
def hushed() -> Iterator[None]:
    """Silence a library that warns about its own internals, on which a user cannot act.

    Threads take turns, or the later one would put back the silence that it found.
    """
    with _HUSHING, warnings.catch_warnings(action="ignore"):
        before = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(before)
