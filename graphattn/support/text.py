"""Reading the text files that users write."""

import io
from pathlib import Path

from graphattn.errors import InputError


def read_text(path: str | Path) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark and with `\\n` newlines."""
    import webencodings  # layers import this module, and must work in a checkout without it

    try:
        text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text (line {line}: {error}); save it as UTF-8"
        ) from None
    return io.StringIO(text, newline=None).read()
