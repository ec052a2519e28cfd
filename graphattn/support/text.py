"""Reading the text files that users write."""

import codecs
from pathlib import Path

from graphattn.errors import InputError


def read_text(path: str | Path) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark and with `\\n` newlines."""
    with Path(path).open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        return Path(path).read_text(encoding="utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text ({error}); save it as UTF-8"
        ) from None
