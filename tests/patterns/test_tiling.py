import itertools
from collections import Counter

import numpy as np
import pytest
from cases import random_pattern

import graphattn as ga
from graphattn.patterns import Pattern, causal, neighbourhood, octagon, square
from graphattn.patterns.lattice import class_box
from graphattn.patterns.tiling import tile


def edges(pattern, grid):
    return set(
        zip(*(x.tolist() for x in ga.Graph.from_pattern(pattern, grid).edges()), strict=True)
    )


def moved(pattern, offset):
    return Pattern(*pattern.kernels, lattice=pattern.lattice, offset=offset, border=pattern.border)


def test_the_octagon_on_the_papers_grids():
    (tiles,) = tile(octagon(), (56, 56))
    assert Counter((tiles.update >= 0).sum(1).tolist()) == {12: 229, 6: 18, 10: 28}
    assert len(edges(octagon(), (56, 56))) == 71_824
    assert len(tile(octagon(), (28, 28))[0].update) == 75
    # Centred on the corner between rows −1/0 and columns 3/4, it keeps its lower half.
    assert [2, 3, 4, 5, 59, 60] in [row[row >= 0].tolist() for row in tiles.update]


def test_windows_start_at_the_corner():
    assert edges(square(7, 7), (10, 16)) == edges(moved(square(7, 7), (0, 0)), (10, 16))


@pytest.mark.parametrize("seed", range(150))
def test_every_cell_is_updated_exactly_once_and_hears_no_cell_twice(seed):
    pattern, grid = random_pattern(seed)
    groups = tile(pattern, grid)
    updated = np.concatenate([group.update[group.update >= 0] for group in groups])
    assert sorted(updated) == list(range(np.prod(grid)))
    for row in itertools.chain(*(group.sensor for group in groups)):
        assert len(set(row[row >= 0])) == (row >= 0).sum()
        assert -1 <= row.min() <= row.max() < np.prod(grid)


@pytest.mark.parametrize("seed", range(60))
def test_the_shift_has_the_fewest_kernels_then_the_most_edges_then_comes_first(seed):
    pattern, grid = random_pattern(seed)

    def cost(offset):
        groups = tile(moved(pattern, offset), grid)
        count = sum(((g.update >= 0).sum(1) * (g.sensor >= 0).sum(1)).sum() for g in groups)
        return sum(len(g.update) for g in groups), -count

    best = min(itertools.product(*map(range, class_box(pattern.lattice))), key=cost)
    assert edges(moved(pattern, None), grid) == edges(moved(pattern, best), grid)


@pytest.mark.parametrize("border", ["clip", "slide", "wrap"])
@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (5, 1), (3, 2), (3, 3), (7, 2)])
@pytest.mark.parametrize("grid", [(5, 9), (16, 7), (2, 3)])
def test_neighbourhoods_match_a_loop(border, size, dilation, grid):
    def heard(index, length):
        around = [index + dilation * step for step in range(-(size // 2), size // 2 + 1)]
        if border == "wrap":
            return {other % length for other in around}
        if border == "clip":
            return [other for other in around if 0 <= other < length]
        same_class = range(index % dilation, length, dilation)
        return sorted(same_class, key=lambda other: abs(other - index))[:size]

    expected = {
        (r * grid[1] + c, row * grid[1] + column)
        for row, column in itertools.product(*map(range, grid))
        for r, c in itertools.product(heard(row, grid[0]), heard(column, grid[1]))
    }
    assert edges(neighbourhood(size, dilation, border=border), grid) == expected


def test_a_causal_window_never_hears_the_future():
    assert edges(causal(3), 5) == {(s, u) for u in range(5) for s in range(max(u - 2, 0), u + 1)}


def test_a_panorama_wraps_on_one_axis_only():
    heard = {s for s, u in edges(square(1, 3, border=("clip", "wrap")), (3, 4)) if u == 0}
    assert heard == {0, 1, 3, 4, 5, 7}


def test_wrapping_names_the_sizes_that_work():
    with pytest.raises(
        ValueError, match="axis 1 must be a multiple of 6, such as 54 or 60, got 56"
    ):
        ga.Graph.from_pattern(octagon(border="wrap"), (56, 56))
    assert len(edges(octagon(border="wrap"), (8, 12))) == 8 * 12 * 24


@pytest.mark.parametrize(
    ("pattern", "grid", "message"),
    [
        (octagon(), (10**6, 10**6), "cells in a grid is limited"),
        (neighbourhood(31), (2048, 2048), "index tables is limited"),
        (octagon(), (0, 4), "at least 1, got 0"),
        (octagon(), (4.0, 4), "got 4.0"),
        (octagon(), 16, "pattern is 2-D but the grid 16 is 1-D"),
    ],
)
def test_grids_that_are_refused(pattern, grid, message):
    with pytest.raises(ValueError, match=message):
        ga.Graph.from_pattern(pattern, grid)
