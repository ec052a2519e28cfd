"""A pattern's picture as a file."""

import io
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from graphattn.errors import check_choice
from graphattn.patterns.picture import FONT_SIZE, INK, PAPER, Picture
from graphattn.support.files import write_atomically

_SCALE = 2


def save_picture(picture: Picture, path: Path) -> None:
    """Write `picture` as PNG or SVG, as the name says."""
    check_choice("picture format", path.suffix.lower(), (".png", ".svg"))
    content = picture.svg().encode() if path.suffix.lower() == ".svg" else _png(picture)
    write_atomically(path, content)


def _png(picture: Picture) -> bytes:
    from matplotlib.font_manager import findfont  # Pillow's own font has no ×

    size = round(_SCALE * picture.width), round(_SCALE * picture.height)
    image = Image.new("RGB", size, PAPER)
    draw = ImageDraw.Draw(image)
    for colour, boxes in picture.boxes.items():
        for x, y, width, height in boxes:
            left, top, right, bottom = (round(_SCALE * n) for n in (x, y, x + width, y + height))
            draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), colour)
    font = ImageFont.truetype(findfont("DejaVu Sans"), _SCALE * (FONT_SIZE - 1))
    for x, y, text in picture.labels:
        draw.text((_SCALE * x, _SCALE * y), text, INK, font, anchor="ls")
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()
