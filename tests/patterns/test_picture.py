import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageColor

from graphattn import Graph
from graphattn.patterns import Kernel, Pattern, Shape, causal, cross, octagon, video
from graphattn.patterns.gallery import GALLERY
from graphattn.patterns.panels import MARK_COLOURS, kernel_panels, small_grid, tiling_panels
from graphattn.patterns.picture import draw_pattern
from graphattn.vision.viz.pattern import save_picture


def art(panel):
    return "\n".join(" ".join(mark or "." for mark in row) for row in panel.marks.tolist())


@pytest.mark.parametrize(
    ("name", "border"),
    [(n, b) for n in GALLERY for b in ("clip", "wrap") if n != "causal" or b == "clip"],
)
def test_the_marked_cells_are_those_that_hear_and_are_heard(name, border):
    pattern = GALLERY[name](border=border)
    assert "\n\n".join(map(art, kernel_panels(pattern))) == str(pattern)
    grid = small_grid(pattern)
    hears = Graph.from_pattern(pattern, grid).to_dense().bool().numpy()
    marks = np.stack([panel.marks for panel in tiling_panels(pattern, grid, grid)])
    for drawn in marks.reshape(-1, len(hears)):  # in 1-D, each row is one copy
        assert np.array_equal(hears[drawn == "U"].any(0), drawn != "")
    assert ElementTree.fromstring(pattern._repr_svg_()).tag.endswith("svg")


def test_tiles_that_touch_differ_in_shade():
    (panel,) = tiling_panels(octagon(), (56, 40), (56, 40))
    assert len(np.unique(panel.owner)) == octagon().report((56, 40)).kernels
    for axis in (0, 1):
        borders = np.diff(panel.owner, axis=axis) != 0
        assert np.array_equal(borders, np.diff(panel.shade, axis=axis) != 0)


def test_a_cut_view_says_so():
    (panel,) = tiling_panels(octagon(), (56, 40), (18, 99))
    assert panel.marks.shape == (18, 40)
    assert "first 18×40 of 56×40" in panel.title


@pytest.mark.parametrize("pattern", [octagon(), causal(4), video(2)], ids=["2-D", "1-D", "3-D"])
def test_png_and_svg_show_the_same_cells(pattern, tmp_path):
    picture = draw_pattern(pattern, small_grid(pattern))
    save_picture(picture, tmp_path / "p.PNG")
    save_picture(picture, tmp_path / "p.svg")
    image, svg = Image.open(tmp_path / "p.PNG"), ElementTree.parse(tmp_path / "p.svg").getroot()
    assert image.size == (2 * int(svg.get("width")), 2 * int(svg.get("height")))
    paths = {element.get("fill"): element.get("d") for element in svg}
    for colour in (MARK_COLOURS["U"], MARK_COLOURS["s"]):
        assert paths[colour].count("M") == len(picture.boxes[colour]) > 2
        for x, y, _, _ in picture.boxes[colour]:
            assert image.getpixel((2 * x + 6, 2 * y + 6)) == ImageColor.getrgb(colour)


def test_huge_patterns_do_not_swamp_a_notebook():
    sparse = Pattern(Kernel(Shape.box(1, 1), cross(2).kernels[0].sensor.spread(200)))
    assert len(sparse._repr_svg_()) < 100_000
    long = Shape.box(1, 4000)
    assert Pattern(Kernel(long, long), border="wrap")._repr_svg_() is None


def test_reports_and_pictures_need_neither_torch_nor_matplotlib():
    script = (
        "import sys; sys.modules.update(torch=None, matplotlib=None)\n"
        "from graphattn.patterns import octagon\n"
        "print(octagon().report((56, 56)).edges, octagon()._repr_svg_()[:4])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "71824 <svg\n"
