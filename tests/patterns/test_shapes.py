import numpy as np
import pytest

from graphattn.patterns import Kernel, Pattern, Shape, octagon

ELL = Shape([(0, 0), (0, 1), (0, 2), (1, 0)])


def test_four_ways_to_one_shape():
    cells = [(-1, 1), (0, -1), (0, 0)]
    mask = np.array([[0, 0, 1], [1, 1, 0]], dtype=bool)
    assert Shape.from_mask(mask) == Shape(cells) == Shape.from_ascii(". . #\n# # .")
    assert Shape.from_predicate(lambda r, c: (r, c) in cells, reach=1) == Shape(cells)


def test_one_and_three_dimensions():
    assert Shape.from_ascii("#.#", ndim=1) == Shape([-1, 1])
    assert Shape.from_ascii("#.\n\n.#", ndim=3) == Shape([(-1, 0, -1), (0, 0, 0)])
    assert len(Shape.from_predicate(lambda *cell: sum(map(abs, cell)) <= 1, 1, ndim=3)) == 7


def test_set_algebra():
    bar = Shape.box(1, 3)
    assert ELL | bar == Shape([*ELL, (0, -1)])
    assert ELL & bar == Shape([(0, 0), (0, 1)])
    assert ELL - bar == Shape([(0, 2), (1, 0)])
    assert not bar - bar


def test_dilating_and_spreading():
    assert Shape.box(1, 2).dilate(1) == Shape.box(3, 4)
    assert Shape([(5, 0)]).dilate(ELL) == ELL.shift(5, 0)
    assert Shape.box(3).spread(4) == Shape([-4, 0, 4])


@pytest.mark.parametrize("turns", [-1, 1, 2, 3, 4])
@pytest.mark.parametrize("axes", [(1, 2), (0, 2), (2, 1)])
def test_rotating_and_mirroring_as_numpy(turns, axes):
    mask = np.random.default_rng(0).random((3, 5, 7)) < 0.4
    shape = Shape.from_mask(mask)
    assert shape.rotate(turns, axes) == Shape.from_mask(np.rot90(mask, turns, axes))
    assert shape.mirror(axes[0]) == Shape.from_mask(np.flip(mask, axes[0]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Shape([(0, 0), (1,)]), "1, 2 or 3 coordinates"),
        (lambda: Shape(3), "list of cells.*got 3"),
        (lambda: Shape([(0.5, 1)]), "whole numbers, got"),
        (lambda: Shape.from_mask([[0.5]]), "True and False"),
        (lambda: ELL | Shape([1]), "2-D shape with a 1-D"),
        (lambda: ELL.shift(1), "2 numbers"),
        (lambda: Shape([1]).rotate(), "no axis -2"),
        (lambda: Shape.box(0, 3), "got 0"),
        (lambda: Shape.box(10**6, 10**6), "limited to"),
        (lambda: Shape([(0, 0), (10**5, 10**5)]), "limited to"),
        (lambda: Shape(range(10**12)), "limited to"),
        (lambda: ELL.dilate(10**6), "limited to"),
        (lambda: octagon(10**6), "limited to"),
        (lambda: Kernel(ELL, Shape([])), "no sensor cell"),
        (lambda: Kernel(ELL, [(0, 0)]), "must be a Shape, got list"),
        (lambda: Pattern(ELL), "Kernel.*got Shape"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
