import codecs
import sys

import pytest

from graphattn.errors import InputError
from graphattn.patterns import Pattern, causal, cross, halo, neighbourhood, square, video
from graphattn.patterns.loading import MAX_FILE_BYTES, as_pattern, load_pattern

ART = "border = wrap\n. s .\ns U s\n. s .\n"
PYTHON = """from graphattn.patterns import cross
def mine():
    return cross(1, border="wrap")  # größer
"""
SAVED = {
    "clean": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "tabs": lambda text: text.replace("    ", "\t").replace(" ", "\t").encode(),
    "trailing blanks": lambda text: (text.replace("\n", " \t\n") + "\n \n").encode(),
    "leading blank lines": lambda text: f"\n\n{text}".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(content, name="my.txt", suffix=""):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_pattern(f"{tmp_path / name}{suffix}")

    return load


@pytest.mark.parametrize("way", SAVED)
def test_files_read_alike_however_they_were_saved(load, way):
    assert load(SAVED[way](ART)) == cross(1, border="wrap")
    assert load(SAVED[way](PYTHON), "my.py", ":mine") == cross(1, border="wrap")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ndim = 1\ns s s U", causal(4)),
        (f"ndim: 3\n\n{video(2)}", video(2)),
        (".s.\n\nsUs\n\n.s.", cross(1)),
        ("ndim = 2\nssss\nsUUs\n\nsUUs\nssss", square(2, 4)),
        ("Border = clip, wrap\n.s.\nsUs\n.s.", cross(1, border=("clip", "wrap"))),
        (f'offset = 0, 0\nborder = "slide"\n{halo(2, 1)}', halo(2, 1, border="slide")),
        ("lattice = [[1, 1], [0, 2]]\nUU", Pattern.from_ascii("UU", lattice=((1, 1), (0, 2)))),
    ],
)
def test_settings_above_the_art(load, text, expected):
    assert load(text) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ndim = 2\n\nsss\nsU\n", "ragged art: line 4 has 2 cells but line 3 has 3"),
        ("border = wrap\ns s s\ns X s", "unknown character 'X' at line 3, column 3"),
        ("sss", "no update cell"),
        ("", "no update cell"),
        ("UU.U", "cannot tile"),
        (str(video(2)), "'ndim = 3' if it is 3-D"),
        ("boarder = wrap\nU", "line 1: 'boarder'.*Did you mean 'border'"),
        ("ndim = 1\nndim = 2\nU", "line 2 sets ndim a second time"),
        ("ndim = three\nU", "ndim must be a whole number"),
        ("border = \nU", "unknown border"),
        ("lattice = 3\nU", "a lattice is a sequence"),
        ("offset = left\nU", "whole numbers"),
        (b"s\xe9U", "not UTF-8"),
        ("U" * (MAX_FILE_BYTES + 1), "limited to"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_mistakes_in_art_name_the_file_and_the_cause(load, content, message):
    with pytest.raises(InputError, match=message) as caught:
        load(content)
    assert "my.txt" in str(caught.value)


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [
        ("x = 1\ny = 1 / 0", ":x", "line 3: ZeroDivisionError"),
        ("def f():\n    return oops", ":f", "line 3: NameError"),
        ("x = (", ":x", "line 2: SyntaxError"),
        ("\nx = Pattern.from_ascii('sss')", ":x", "line 3: the kernel has no update cell"),
        ("raise SystemExit(0)", ":x", "line 2: SystemExit"),
        ("x = Shape.box(3, 3)", ":x", "must be a Pattern, got Shape"),
        ("a, b = cross(), disc()", ":c", "defines no 'c'; its patterns: a, b"),
        ("a, b = cross(), disc()", "", "needs a name"),
        ("def f():\n    pass\ndef g(n=1):\n    pass", "", "needs a name.*its patterns: f, g"),
        ("def main():\n    1 / 0", "", "its patterns: none"),
        ("def f(n=1):\n    return cross(n)", ":f(m=2)", "unexpected keyword argument 'm'"),
        ("def f(n):\n    return cross(n)", ":f", "missing 1 required"),
        ("x = cross()", ":x(2)", "takes no arguments"),
    ],
)
def test_mistakes_in_python_give_the_line(load, source, suffix, message):
    before = list(sys.path)
    with pytest.raises(InputError, match=message) as caught:
        load(f"from graphattn.patterns import *\n{source}", "my.py", suffix)
    assert "my.py" in str(caught.value)
    assert sys.path == before


def test_a_python_file_may_import_its_neighbour_and_needs_no_name(load, tmp_path):
    (tmp_path / "reach_of_mine.py").write_text("REACH = 3")
    source = "from reach_of_mine import *\nfrom graphattn.patterns import cross\np = cross(REACH)"
    assert load(source, "my file.py") == cross(3)


def test_a_function_in_a_file_takes_arguments_and_needs_no_name(load):
    source = """from graphattn.patterns import cross
def twice(n):
    return 2 * n
def mine(half=1, *, border="clip"):
    return cross(twice(half), border=border)
"""
    assert load(source, "my.py") == cross(2)
    assert load(source, "my.py", ":mine(2, border='wrap')") == cross(4, border="wrap")
    with pytest.raises(InputError, match="write numbers and quoted strings"):
        load(source, "my.py", ":mine(border=wrap)")


def test_names_and_calls():
    assert load_pattern("Neighborhood") == neighbourhood()
    assert load_pattern("halo(4, reach=1, border='wrap')") == halo(4, 1, border="wrap")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("octogon", "Did you mean 'octagon'"),
        ("halo(size)", "cannot read the arguments"),
        ("halo(side=3)", "wrong arguments"),
        ("absent.txt", "no pattern file absent.txt"),
        ("absent.py:cross", "no pattern file absent.py"),
    ],
)
def test_unknown_patterns(text, message):
    with pytest.raises(InputError, match=message):
        load_pattern(text)


def test_a_stored_name_never_runs_a_file(tmp_path):
    (tmp_path / "my.py").write_text(PYTHON)
    with pytest.raises(InputError, match="unknown pattern"):
        as_pattern(f"{tmp_path / 'my.py'}:mine")
