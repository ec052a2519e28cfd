import json
import re

import pytest
import torch
from PIL import Image
from samples import write_npz

import graphattn as ga
from graphattn.cli import main
from graphattn.patterns import Pattern, cross, octagon
from graphattn.patterns.gallery import GALLERY


@pytest.fixture
def graphattn(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*args, code=0):
        with pytest.raises(SystemExit) as caught:
            main(list(args))
        printed = capsys.readouterr()
        assert caught.value.code == code, printed.err
        return printed.err if code else printed.out

    return run


def test_kernel_tiling_and_report_without_colour(graphattn):
    out = graphattn("pattern", "octagon")
    kernel, tiling, *_ = out.split("\n\n")
    assert kernel == f"kernel\n{octagon()}"
    cells = tiling.partition("\n")[2]
    assert (cells.count("U"), cells.count("s")) == (12, 12)
    assert len(set(cells.split())) >= 5  # three symbols at least tell the other octagons apart
    assert str(octagon().report((56, 56))) in out
    assert "\x1b" not in out


def test_colour_adds_nothing_to_the_text(graphattn, monkeypatch):
    plain = graphattn("pattern", "hexagon")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    coloured = graphattn("pattern", "hexagon")
    assert coloured != plain
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured).split() == plain.split()


@pytest.mark.parametrize("name", [*GALLERY, "octagon(border='wrap')", "cross(30)", "causal(99)"])
def test_drawings_fit_a_narrow_terminal(graphattn, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "50")
    drawings, _, report = graphattn("pattern", name).partition("U: updated")
    assert max(len(line) for line in drawings.splitlines() if "terminal" not in line) <= 50
    assert "receptive field" in report


def test_grid_json_and_output(graphattn):
    result = json.loads(graphattn("pattern", "cross(1)", "--grid", "5x9", "--json"))
    assert (result["grid"], result["edges"], result["layers_to_hear_all"]) == ([5, 9], 197, 12)
    assert Pattern.from_dict(result["pattern"]) == cross(1)
    assert "6×6×6" in graphattn("pattern", "video", "--grid", "6", "--output", "v.png")
    assert Image.open("v.png").format == "PNG"


def test_no_argument_lists_the_gallery(graphattn):
    assert [line.split()[0] for line in graphattn("pattern").splitlines()[1:]] == list(GALLERY)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["octogon"], "Did you mean 'octagon'"),
        (["octagon", "--grid", "big"], "such as 56 or 28x40"),
        (["octagon", "--grid", "0x4"], "at least 1"),
        (["octagon", "--grid", "4x4x4"], "2-D but the grid"),
        (["octagon", "--grid", "1000"], "limited to 32,768"),
        (["octagon", "--output", "notes.txt"], "choose from .png, .svg"),
        (["--output", "p.png"], "name a pattern"),
    ],
)
def test_mistakes(graphattn, tmp_path, args, message):
    assert message in graphattn("pattern", *args, code=2)
    assert not list(tmp_path.iterdir())


def test_a_users_pattern_trains_and_the_run_outlives_its_file(graphattn, tmp_path):
    art = ". s . .\ns U s s\n. s . ."
    mine = tmp_path / "my.py"
    mine.write_text(f"from graphattn.patterns import Pattern\ncross = Pattern.from_ascii({art!r})")
    assert art in graphattn("pattern", "my.py:cross")
    write_npz(tmp_path / "data.npz")
    flags = ["--data", "data.npz", "--epochs", "3", "--batch-size", "8", "--backend", "torch"]
    graphattn("train", "--pattern", "my.py:cross", "--output", "run", *flags)
    mine.unlink()

    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["train_loss"] for line in lines]
    assert losses[-1] < losses[0]
    model = ga.load("run", backend="torch")
    layer = next(module for module in model.modules() if isinstance(module, ga.GraphAttention))
    assert layer.builder.pattern == Pattern.from_ascii(art)
    assert model(torch.zeros(1, 3, 12, 16)).shape == (1, 3)
    assert "my.py" not in (tmp_path / "run/config.toml").read_text()
