"""`graphattn pattern`."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from graphattn.cli.console import show, show_json, show_table, tell
from graphattn.cli.options import Json, parse_grid
from graphattn.errors import InputError

if TYPE_CHECKING:
    from graphattn.patterns.panels import Panel

DEFAULT_GRIDS = {1: (256,), 2: (56, 56), 3: (8, 28, 28)}
TILE_SYMBOLS = "-#o:+x"  # unlike in weight, so that tiles stand apart without colour
MOST_KERNEL_ROWS = 48


def command(
    pattern: Annotated[
        str | None,
        Argument(
            help='A name, a call such as "square(2, 4)", a text file, file.py, or a name or call '
            'in it such as "file.py:mine(2)". Leave it out to list the names.'
        ),
    ] = None,
    grid: Annotated[
        str | None,
        Option(help="Sizes such as 28x40, or one for all axes. By default 256, 56x56 or 8x28x28."),
    ] = None,
    output: Annotated[Path | None, Option(help="Also draw it in this .png or .svg file.")] = None,
    as_json: Json = False,
) -> None:
    """Check a pattern, draw its kernel and its tiling, and report what it does."""
    from graphattn.patterns.loading import load_pattern
    from graphattn.patterns.panels import fitting_grid, kernel_panels, small_grid, tiling_panels
    from graphattn.patterns.picture import draw_pattern
    from graphattn.vision.viz.pattern import save_picture

    if pattern is None:
        if grid or output or as_json:
            raise InputError("name a pattern, as in: graphattn pattern octagon")
        _list_gallery()
        return
    found = load_pattern(pattern)
    sizes = fitting_grid(found, DEFAULT_GRIDS[found.ndim]) if grid is None else parse_grid(grid)
    sizes = sizes * found.ndim if len(sizes) == 1 else sizes
    report = found.report(sizes)
    if output:
        save_picture(draw_pattern(found, sizes), output)

    if as_json:
        show_json(dataclasses.asdict(report) | {"pattern": found.to_dict()})
    else:
        width = max(shutil.get_terminal_size().columns, 20)
        *others, columns = small_grid(found)
        most = (*others, width // 2 if found.ndim == 2 else min(columns, width // 2))
        kernels = kernel_panels(found)
        _show_panels([p for p in kernels if _fits(p, width)], width)
        if not all(_fits(panel, width) for panel in kernels):
            show("A kernel is too large for the terminal; draw it with --output.\n")
        tiling = tiling_panels(found, sizes, most)
        _show_panels(tiling, width)
        _show_legend([*kernels, *tiling])
        show(f"{'lattice':<18}{', '.join(str(step).replace(',)', ')') for step in found.lattice)}")
        show(f"{'border':<18}{', '.join(found.border)}")
        show(report)
    if output:
        tell(f"Picture: {output}")


def _list_gallery() -> None:
    import inspect

    from graphattn.patterns.gallery import GALLERY

    rows = [
        (name, (inspect.getdoc(make) or "").partition("\n")[0].replace("`", ""))
        for name, make in GALLERY.items()
    ]
    show_table(("pattern", "what it is"), rows, "<<")


def _fits(panel: "Panel", width: int) -> bool:
    rows, columns = panel.marks.shape
    return bool(rows <= MOST_KERNEL_ROWS and 2 * columns <= width)


def _show_panels(panels: Sequence["Panel"], width: int) -> None:
    """Print the panels side by side, in as many bands as the width requires."""
    bands: list[list[Text]] = []
    for lines in map(_lines, panels):
        if bands and len(bands[-1]) == len(lines) and len(bands[-1][0] + lines[0]) + 2 <= width:
            bands[-1] = [left + "  " + right for left, right in zip(bands[-1], lines, strict=True)]
        else:
            bands.append(lines)
    console = Console(soft_wrap=True)
    for band in bands:
        for line in band:
            if not console.is_terminal:
                line.rstrip()
            console.print(line)
        console.print()


def _lines(panel: "Panel") -> list[Text]:
    from graphattn.patterns.panels import MARK_COLOURS, TILE_COLOURS

    lines = [Text(panel.title)]
    for marks, shades in zip(panel.marks.tolist(), panel.shade.tolist(), strict=True):
        lines.append(Text())
        for mark, shade in zip(marks, shades, strict=True):
            if mark:
                ink = "black" if mark == "s" else "bright_white"
                lines[-1].append(f"{mark} ", f"{ink} on {MARK_COLOURS[mark]}")
            elif shade >= 0:
                lines[-1].append(f"{TILE_SYMBOLS[shade]} ", f"#66788a on {TILE_COLOURS[shade]}")
            else:
                lines[-1].append(". ", "dim")
    width = max(map(len, lines))
    return [line + " " * (width - len(line)) for line in lines]


def _show_legend(panels: Sequence["Panel"]) -> None:
    from graphattn.patterns.kernel import LEGEND

    used = [f"{m}: {LEGEND[m]}" for m in LEGEND if any((p.marks == m).any() for p in panels)]
    if shades := max(int(panel.shade.max()) + 1 for panel in panels):
        used.append(f"{' '.join(TILE_SYMBOLS[:shades])}: updated by other copies")
    show("; ".join(used) + "\n")
