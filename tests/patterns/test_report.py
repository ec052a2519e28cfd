import math
from collections import Counter

import networkx as nx
import numpy as np
import pytest

from graphattn import Graph
from graphattn.errors import InputError
from graphattn.patterns import Kernel, Pattern, Shape, causal, cross, halo, octagon, window
from graphattn.patterns.gallery import GALLERY
from graphattn.patterns.panels import fitting_grid

GRIDS = {1: (150,), 2: (11, 17), 3: (4, 5, 9)}


def check_against_the_real_graph(pattern, grid):
    """Compare with networkx's own slow answers on the graph that attention runs on."""
    report = pattern.report(grid)
    graph = Graph.from_pattern(pattern, grid).to_networkx()
    centre = np.ravel_multi_index([size // 2 for size in grid], grid)
    layers = nx.single_source_shortest_path_length(graph.reverse(), centre).values()
    assert report.edges == graph.number_of_edges() == report.multiply_adds / 2
    assert report.components == nx.number_weakly_connected_components(graph)
    assert report.layers_to_hear_all == (
        nx.diameter(graph) if nx.is_strongly_connected(graph) else None
    )
    assert report.receptive_field == tuple(
        sum(layer <= n for layer in layers) for n in range(max(layers) + 1)
    )
    assert sum(report.times_sensed.values()) == math.prod(grid)
    if all(len(kernel.update) == 1 for kernel in pattern.kernels):
        assert report.times_sensed == Counter(degree for _, degree in graph.out_degree)
    assert f"{report.edges:,}" in str(report)
    return report


@pytest.mark.parametrize(
    ("name", "border"),
    [(n, b) for n in GALLERY for b in ("clip", "slide", "wrap") if n != "causal" or b == "clip"],
)
def test_gallery_reports_are_exact(name, border):
    pattern = GALLERY[name](border=border)
    check_against_the_real_graph(pattern, fitting_grid(pattern, GRIDS[pattern.ndim]))


def test_reports_of_lopsided_patterns_are_exact():
    rng, connected = np.random.default_rng(0), 0
    for trial in range(60):
        ndim = 1 + trial % 3
        update = Shape.box(*rng.integers(1, 3, ndim))
        sensor = Shape(rng.integers(-2, 3, (4 * ndim, ndim)).tolist())
        border = rng.choice(["clip", "slide", "wrap"], ndim).tolist()
        pattern = Pattern(Kernel(update, sensor), border=border)
        report = check_against_the_real_graph(pattern, fitting_grid(pattern, GRIDS[ndim]))
        connected += report.layers_to_hear_all is not None
    assert 15 <= connected <= 55


def test_two_kernels_and_cells_that_hear_nobody():
    check_against_the_real_graph(Pattern.from_ascii("s U . .\n---\n. s U s", ndim=1), (23,))
    deaf = Pattern.from_ascii("s . . H H", ndim=1, offset=0)
    assert check_against_the_real_graph(deaf, (2,)).components == 2


def test_figures_known_by_hand():
    report = octagon().report((56, 56))
    assert (report.kernels, report.edges, report.receptive_field[:2]) == (275, 71_824, (1, 24))
    assert cross(1).report((56, 40)).layers_to_hear_all == 55 + 39
    assert halo(4, 1).report((8, 8)).times_sensed == {1: 36, 2: 24, 4: 4}
    assert cross().report((1, 1)).layers_to_hear_all == 0


def test_the_text_says_how_a_pattern_falls_short():
    assert "no: 6 separate parts" in str(window(7).report((14, 21)))
    assert "one way only" in str(causal(4).report(20))
    assert "after 12 layers" in str(cross(1).report((5, 9)))


@pytest.mark.parametrize(
    ("pattern", "grid", "message"),
    [
        (octagon(), (200, 200), "limited to 32,768, got 40,000; use a grid smaller"),
        (causal(4000), 1000, "sensors, over all kernels"),
        (octagon(), (5,), "2-D but the grid"),
        (octagon(border="wrap"), (56, 56), "cannot wrap"),
    ],
)
def test_refusals(pattern, grid, message):
    with pytest.raises(InputError, match=message):
        pattern.report(grid)
