"""Draws the pictures under `pictures/` from the real patterns and graphs."""

import numpy as np
import torch
from mkdocs.structure.files import File

import graphattn as ga
from graphattn.patterns import Kernel, Pattern, Shape, octagon, square
from graphattn.patterns.gallery import GALLERY
from graphattn.patterns.panels import MARK_COLOURS, plain_panel
from graphattn.patterns.picture import INK, draw_pattern, lay_out


def on_files(files, config):
    pictures = {name: make()._repr_svg_() for name, make in GALLERY.items()}
    pictures |= {"edges": edges(), "graphs": graphs(), "borders": borders(), "two": two_kernels()}
    for name, svg in pictures.items():
        files.append(File.generated(config, f"pictures/{name}.svg", content=svg))


def as_marks(hears, own):
    """Sensors as `s`, and among them the cells that are being updated as `U`."""
    return np.where(hears, np.where(own, "U", "s"), "")


def edges():
    """One small graph, as arrows and as a matrix."""
    pattern, nodes = Pattern.from_ascii("s U U s", ndim=1), 6
    graph = ga.Graph.from_pattern(pattern, nodes)
    matrix = plain_panel("as a matrix", as_marks(graph.to_dense().bool().numpy(), False))
    picture = lay_out([[(matrix, 22)]], 560, legend=False)
    left, step, top, bottom = picture.width + 30, 40, 48, 152
    picture.labels.append((left - 12, 25, "as edges"))
    picture.labels.append((left + step * nodes - 16, top + 4, "sensor"))
    picture.labels.append((left + step * nodes - 16, bottom + 4, "update"))
    picture.width = left + step * nodes + 40
    parts = [
        f'<path stroke="{INK}" d="M{left + step * s} {top}L{left + step * u} {bottom}"/>'
        for s, u in graph.to_edge_index().T.tolist()
    ]
    for y, mark, ink in ((top, "s", INK), (bottom, "U", "white")):
        for node in range(nodes):
            x = left + step * node
            parts.append(f'<circle cx="{x}" cy="{y}" r="12" fill="{MARK_COLOURS[mark]}"/>')
            parts.append(f'<text x="{x - 3.5}" y="{y + 4.5}" fill="{ink}">{node}</text>')
    return picture.svg().replace("</svg>", "\n".join([*parts, "</svg>"]))


def graphs():
    """Whom one cell hears, above the whole adjacency matrix, for three graphs."""
    grid, cell = (9, 9), 40
    q, k = torch.randn(2, 1, 1, 81, 16, generator=torch.Generator().manual_seed(0))
    named = {
        "full attention": ga.Graph.full(81),
        "a pattern": ga.Graph.from_pattern(octagon(), grid),
        "Top-k": ga.TopK(8)(q, k, grid).sample(),
    }
    above, below = [], []
    for title, graph in named.items():
        hears, own = graph.to_dense().bool().numpy(), np.arange(81) == cell
        above.append((plain_panel(title, as_marks(hears[cell], own).reshape(grid)), 18))
        below.append((plain_panel(f"{hears.sum():,} edges", as_marks(hears, own[:, None])), 2))
    return lay_out([above, below], 560, legend=False).svg()


def borders():
    """What the corner cell of `square(1, 5)` hears under each border."""
    panels = []
    for border in ("clip", "slide", "wrap"):
        hears = ga.Graph.from_pattern(square(1, 5, border=border), (8, 8)).to_dense()[0].bool()
        marks = as_marks(hears.numpy(), np.arange(64) == 0).reshape(8, 8)
        panels.append((plain_panel(border, marks), 17))
    return lay_out([panels], 560).svg()


def two_kernels():
    eight = octagon().kernels[0].update
    four = Shape.box(2, 2).shift(4, 4)
    pattern = Pattern(Kernel(eight, eight.dilate(1)), Kernel(four, four.dilate(1)))
    return draw_pattern(pattern, (18, 18)).svg()
