import json
import pickle
import re

import pytest
from cases import random_pattern

from graphattn.patterns import Kernel, Pattern, Shape, octagon, square

OCTAGON = """
    . . s s . .
    . s U U s .
    s U U U U s
    s U U U U s
    . s U U s .
    . . s s . .
"""


def test_the_drawn_octagon_is_the_named_one():
    drawn = Pattern.from_ascii(OCTAGON)
    assert drawn == octagon() == Pattern.from_ascii(OCTAGON.replace(" ", ""))
    assert len({drawn, octagon(), octagon(border="wrap")}) == 2


@pytest.mark.parametrize(
    ("art", "lattice"),
    [
        (OCTAGON, ((2, 3), (0, 6))),
        ("UUU\nUUU", ((2, 0), (0, 3))),
        ("U.\n.U", ((1, 0), (0, 2))),
        ("UU\nU.", ((1, 1), (0, 3))),
        (".U.\nUUU\n.U.", ((1, 2), (0, 5))),
    ],
)
def test_the_choice_of_lattice(art, lattice):
    assert Pattern.from_ascii(art).lattice == lattice


@pytest.mark.parametrize("order", [1, 2, 3, 7])
def test_octagons_of_any_order(order):
    (kernel,) = octagon(order).kernels
    assert len(kernel.update) == 2 * order * (order + 1)
    assert len(kernel.sensor) == 2 * (order + 1) * (order + 2)


def test_any_basis_of_a_lattice_and_any_equivalent_offset_give_one_pattern():
    one = Pattern.from_ascii(OCTAGON, lattice=((3, 2), (-3, 2)), offset=(0, 1))
    assert one == Pattern.from_ascii(OCTAGON, lattice=((3, 2), (0, 4)), offset=(-3, -1))
    assert one.lattice == ((3, 2), (0, 4))


def test_octagons_with_squares_between_them():
    big = octagon().kernels[0]
    small = Kernel(Shape.box(2, 2), Shape.box(4, 4)).shift(4, 4)
    pattern = Pattern(big, small)
    assert pattern.lattice == ((4, 0), (0, 4))
    assert Pattern.from_ascii(str(pattern)) == pattern


@pytest.mark.parametrize("seed", range(40))
def test_a_pattern_survives_data_art_and_pickling(seed):
    pattern, _ = random_pattern(seed)
    rest = {"lattice": pattern.lattice, "offset": pattern.offset, "border": pattern.border}
    assert Pattern.from_dict(json.loads(json.dumps(pattern.to_dict()))) == pattern
    assert Pattern.from_ascii(str(pattern), ndim=pattern.ndim, **rest) == pattern
    assert hash(pickle.loads(pickle.dumps(pattern))) == hash(pattern)


def test_a_shape_that_cannot_tile_is_drawn_with_advice():
    with pytest.raises(ValueError, match="cannot tile") as refusal:
        Pattern.from_ascii("UUU\nUsU\nUUU")
    picture = "\n".join(re.findall(r"^[UuX. ]+$", str(refusal.value), re.MULTILINE))
    assert "U . U" in picture
    assert "X" in picture
    assert "Try a box" in str(refusal.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pattern.from_ascii("sUs\nss"), "ragged art: line 2 has 2 cells but line 1 has 3"),
        (lambda: Pattern.from_ascii("\n s U\n s x"), "'x' at line 3, column 4"),
        (lambda: Pattern.from_ascii("s s"), "no update cell"),
        (lambda: Pattern.from_ascii(""), "no update cell"),
        (lambda: Pattern.from_ascii("U\nU", ndim=1), "one line"),
        (lambda: Pattern.from_ascii("U\nU\n\nU", ndim=3), "slice at line 4 has 1 rows"),
        (lambda: Pattern.from_ascii("UU.\n---\n.UU"), "(?s)overlap.*U X U"),
        (lambda: Pattern.from_ascii("UU", lattice=((1, 0), (0, 3))), r"(?s)U U \..*use \(\(1, 0\)"),
        (lambda: Pattern.from_ascii("UU", lattice=((1, 1), (2, 2))), "independent"),
        (lambda: Pattern.from_ascii("U", border="mirror"), "'mirror'; choose from clip, slide"),
        (lambda: Pattern.from_ascii("U", offset=(1, 2, 3)), "2 numbers"),
        (lambda: Pattern.from_dict({"kernels": [{"update": [[0]]}]}), "stored pattern"),
        (lambda: square(2, 5), "update=2 and sensor=5"),
        (lambda: square(5, 3), "update=5 and sensor=3"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
