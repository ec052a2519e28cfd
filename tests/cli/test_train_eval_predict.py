import contextlib
import io
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from samples import write_folders, write_npz, write_picture

from graphattn.cli import main
from graphattn.vision.viz.confusion import MOST_CLASSES, draw_confusion, most_confused

NAMES = ("$x^{ [bold]", "café 猫", "red\x1b[31m")


def graphattn(*args, terminal=False):
    out, err = io.StringIO(), io.StringIO()
    err.isatty = lambda: terminal
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as caught,
    ):
        main([str(arg) for arg in args])
    return SimpleNamespace(code=caught.value.code, out=out.getvalue(), err=err.getvalue())


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """A finished `graphattn train`, with its folders."""
    root = tmp_path_factory.mktemp("cli")
    write_folders(root / "[pets]" / "train", 8, NAMES)
    write_folders(root / "[pets]" / "test", 2, NAMES, first=8)
    with contextlib.chdir(root):
        flags = ("--data", "[pets]", "--epochs", 8, "--batch-size", 8, "--backend", "torch")
        result = graphattn("train", *flags)
    assert result.code == 0, result.err
    result.run, result.data = root / "runs" / "gha_nano", root / "[pets]"
    return result


def test_help_does_not_load_torch():
    script = "import sys; sys.modules['torch'] = None; from graphattn.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert {"train", "eval", "predict"} <= set(output.split())


def test_train_prints_plain_lines_and_fills_the_run_folder(done):
    assert "Top-1: 100.00% on 6 test images" in done.out
    assert "at epoch 8 of 8" in done.out
    assert "graphattn eval runs/gha_nano" in done.err
    assert sum(line.startswith("epoch 8/8  train loss") for line in done.err.split("\n")) == 1
    assert not {"\x1b", "\r"} & set(done.err)
    lines = [json.loads(line) for line in (done.run / "metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == list(range(1, 9))
    with Image.open(done.run / "curves.png") as curves:
        assert curves.width > curves.height


def test_a_second_run_gets_its_own_folder_and_a_terminal_gets_a_bar(done, monkeypatch):
    monkeypatch.chdir(done.run.parent.parent)
    monkeypatch.setenv("TERM", "xterm")
    flags = ("--config", done.run / "config.toml", "--epochs", 1, "--set", "model.op=gcn")
    result = graphattn("train", *flags, terminal=True)
    assert "Saved in runs/gha_nano-2" in result.out
    assert "━" in result.err
    assert "[pets]" in result.err
    assert 'op = "gcn"' in (done.run.parent / "gha_nano-2" / "config.toml").read_text()


def test_resume_needs_no_other_flag_and_no_particular_folder(done):
    result = graphattn("train", "--resume", done.run)
    assert (result.code, result.out[:40]) == (0, done.out[:40])


@pytest.mark.filterwarnings("error:Glyph")
def test_eval(done):
    table = graphattn("eval", done.run).out
    assert "top-1 100.00% on 6 images" in table
    assert all(name in table for name in (*NAMES[:2], r"red\x1b[31m"))
    assert (done.run / "confusion.png").read_bytes().startswith(b"\x89PNG")
    scores = json.loads(graphattn("eval", done.run, "--split", "train", "--json").out)
    assert (scores["top1"], scores["count"]) == (100, 24)
    assert scores["classes"][1] == {"label": "café 猫", "count": 8, "top1": 100}


def test_eval_of_a_lone_model_file_matches_classes_by_name(done, tmp_path):
    model = shutil.copy(done.run / "model.safetensors", tmp_path)
    assert "give --data" in graphattn("eval", model).err
    for seed, label in enumerate((1, 1, 1, 0)):
        write_picture(tmp_path / "new" / NAMES[1] / f"{seed}.png", label, seed)
    assert (
        json.loads(graphattn("eval", model, "--data", tmp_path / "new", "--json").out)["top1"] == 75
    )
    write_picture(tmp_path / "new" / "ferret" / "a.png")
    assert (
        "'ferret', which the model lacks"
        in graphattn("eval", model, "--data", tmp_path / "new").err
    )


def test_eval_takes_names_for_numbers_as_a_list_or_a_file(done, tmp_path):
    data = write_npz(tmp_path / "set.npz", classes=("0", "1", "2"))
    (tmp_path / "names.txt").write_text("\n".join(NAMES), "utf-8-sig", newline="\r\n")
    for names in (",".join(NAMES), tmp_path / "names.txt"):
        flags = ("--data", data, "--classes", names, "--backend", "torch")
        assert "top-1 100.00% on 7" in graphattn("eval", done.run, *flags).out


def test_predict_names_files_as_typed_and_goes_on_past_a_bad_one(done, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_picture(tmp_path / "[red] é 猫.PNG", 1)
    (tmp_path / "empty.jpg").touch()
    result = graphattn("predict", done.run, "empty.jpg", "./[red] é 猫.PNG", "--json")
    (found,) = json.loads(result.out)
    assert found.pop("probability") > 0.5
    assert found == {"path": "./[red] é 猫.PNG", "label": "café 猫"}
    assert (result.code, result.err) == (2, "error: cannot read empty.jpg: the file is empty\n")
    assert "./[red] é 猫.PNG  café 猫" in graphattn("predict", done.run, "./[red] é 猫.PNG").out
    assert len(json.loads(graphattn("predict", done.run, done.data / "test", "--json").out)) == 6


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("train", "--data", "[missing]"), "no file or folder [missing]"),
        (("train", "--lr", "0.1", "--set", "lr=0.2"), "lr is given twice"),
        (("train", "--img-size", "big"), "img_size"),
        (("train", "--config", "none.toml"), "no settings file"),
        (("train", "--resume", "."), "not a run folder"),
        (("train", "--resume", ".", "--output", "b"), "--output contradicts --resume"),
        (("predict", "nowhere", "a.png"), "no run folder"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    result = graphattn(*args)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert not list(tmp_path.iterdir())


def test_of_many_classes_the_most_confused_are_drawn(tmp_path):
    labels = np.array([*range(1000), 700, 700])
    predictions = np.array([*range(1000), 900, 900])
    shown, counts = most_confused(labels, predictions, 1000)
    assert (len(shown), shown[-2:].tolist()) == (MOST_CLASSES, [700, 900])
    assert counts[-2:, -2:].tolist() == [[1, 2], [0, 1]]
    draw_confusion(labels, predictions, [f"n{n}" for n in range(1000)], tmp_path / "many.svg")
    assert "n700" in (tmp_path / "many.svg").read_text()
