"""What the matplotlib pictures share: fonts for users' text, and saving."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure

from graphattn.errors import check_choice
from graphattn.support.files import write_atomically

LONGEST_NAME = 24


class Fonts:
    """The installed fonts that it takes to draw some texts."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._missing = {ord(letter) for text in texts for letter in text if letter.isprintable()}
        families = []
        fonts = font_manager.fontManager.ttflist
        for font in sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.name)):
            plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
            if self._missing and plain and Path(font.fname).exists():
                drawn = self._missing & font_manager.get_font(font.fname).get_charmap().keys()
                if drawn:
                    families.append(font.name)
                    self._missing -= drawn
        self.style: dict[str, Any] = {
            "parse_math": False,
            "family": list(dict.fromkeys([*families, "DejaVu Sans"])),
        }

    def can_draw(self, text: str) -> bool:
        return text.isprintable() and self._missing.isdisjoint(map(ord, text))


def save_figure(figure: Figure, path: Path, **options: Any) -> None:
    """Write `figure` atomically, in the format that the name says."""
    check_choice("picture format", path.suffix.lower(), (".png", ".svg", ".pdf", ".jpg"))
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix.lower()[1:], **options)
    write_atomically(path, picture.getvalue())
