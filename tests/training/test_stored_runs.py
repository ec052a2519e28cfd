"""Runs stopped in their second epoch, and comparisons, of earlier releases. Never write them again.

`format-1` is from d3a9822, and `format-1-split` from 18fbb9a, which added `split.safetensors`.
If one of these tests fails, users' runs have broken: mend the code, or convert old files as they
are read.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import Notes, small_config
from torch import nn

import graphattn as ga
from graphattn.errors import InputError
from graphattn.vision import compare
from graphattn.vision.data.torch_datasets import read_torch_datasets
from graphattn.vision.models.classifier import restore_model
from graphattn.vision.models.store import origins_of
from graphattn.vision.training import Config, evaluate, resume, train
from graphattn.vision.training.preparation.task import open_task

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("family", EXPECTED)
def test_the_model_loads_and_answers_as_it_did(family):
    model = ga.load(FIXTURES / family, backend="torch")
    logits = model(model.read_image(FIXTURES / "image.png"))
    assert model.classes == ("dark", "light", "stripes")
    assert logits[0].tolist() == pytest.approx(EXPECTED[family]["logits"], abs=1e-4)


@pytest.mark.parametrize("family", EXPECTED)
def test_the_run_resumes_as_it_did(tmp_path, family):
    run = shutil.copytree(FIXTURES / family, tmp_path / family)
    _, last = resume(run, {"data": FIXTURES / "data.npz"}).history
    for name in ("train_loss", "val_loss"):
        assert last[name] == pytest.approx(EXPECTED[family][name], rel=1e-3)


def test_a_comparison_reports_as_it_did(tmp_path):
    folder = shutil.copytree(FIXTURES / "comparison", tmp_path / "comparison")
    first, second = compare.resume(folder, {"data": str(FIXTURES / "data.npz")}).rows
    assert first.top1 == pytest.approx((100 / 3, 100))
    assert (second.name, second.verdict, second.cost.memory) == ("op=gcn", "undecided", 589172)


SPLIT = FIXTURES.with_name("format-1-split")
THEN = json.loads((SPLIT / "expected.json").read_text())
DATA = {"bytes": "bytes.npz", "floats": "floats.npz", "deep": "scans", "seeding-1": "bytes.npz"}


def own_module():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)
    )


def assert_as_then(last, run):
    assert {name: last[name] for name in ("train_loss", "val_loss", "val_count")} == pytest.approx(
        {name: value for name, value in THEN[run].items() if name != "logits"}, rel=1e-3
    )


@pytest.mark.parametrize("run", [*DATA, "module", "saved.safetensors"])
def test_a_model_with_or_without_a_scale_answers_as_it_did(run):
    images = {
        "floats": np.load(SPLIT / "floats.npz")["x"][2],
        "deep": SPLIT / "scans/stripes/2.png",
    }
    model = ga.load(SPLIT / run, backend="torch", model=own_module() if run == "module" else None)
    logits = model(model.read_image(images.get(run, SPLIT / "image.png")))
    assert logits[0].tolist() == pytest.approx(THEN[run]["logits"], abs=1e-4)


@pytest.mark.parametrize("run", DATA)
def test_a_run_with_a_split_resumes_and_scores_as_it_did(tmp_path, run):
    folder = shutil.copytree(SPLIT / run, tmp_path / run)
    outcome = resume(folder, {"data": SPLIT / DATA[run]})
    if run != "seeding-1":  # that goes on with today's draws
        assert_as_then(outcome.history[-1], run)
    assert "seeding" not in (folder / "config.toml").read_text().replace("seeding-1", "")
    assert evaluate(folder, backend="torch").loss == pytest.approx(outcome.best["val_loss"], 1e-4)


def test_a_run_on_a_normalised_dataset_resumes_as_it_did(tmp_path):
    folder, arrays = (
        shutil.copytree(SPLIT / "module", tmp_path / "run"),
        np.load(SPLIT / "floats.npz"),
    )
    images, labels = torch.tensor(arrays["x"]).permute(0, 3, 1, 2) * 2.5, torch.tensor(arrays["y"])

    def go_on(images):
        data = torch.utils.data.TensorDataset(images, labels)
        return ga.train(
            own_module(), data, resume=folder, classes=arrays["classes"], reporter=Notes()
        )

    with pytest.raises(InputError, match="not the one that this run began with"):
        go_on(images + 1)
    assert_as_then(go_on(images).history[-1], "module")
    assert_as_then(go_on(images).history[-1], "module")


def test_fine_tuning_knows_the_floats_that_a_run_read_as_bytes():
    config = small_config(SPLIT / "floats.npz", finetune=SPLIT / "floats", seed=5, val_fraction=0.5)
    assert len(open_task(config).val) == 3  # those that the run held out


@pytest.mark.parametrize("how", ["finetune", "load"])
@pytest.mark.parametrize("added", [0, 6])
def test_fine_tuning_knows_the_images_of_a_run_on_a_normalised_dataset(how, added):
    arrays = np.load(SPLIT / "floats.npz")
    images, labels = torch.tensor(arrays["x"]).permute(0, 3, 1, 2) * 2.5, arrays["y"].tolist()
    items = [*zip(images, labels, strict=True)]
    data = read_torch_datasets(items + [(2 * x.flip(1), y) for x, y in items[:added]], None)
    run = SPLIT / "module"
    origins = origins_of(ga.load(run, model=own_module())[0]) if how == "load" else ()
    config = small_config(None, finetune=None if origins else run, seed=5, val_fraction=0.9)
    task = open_task(config, data, origins)
    assert len(task.val) == THEN["module"]["val_count"] + added
    assert not any("Warning" in note for note in task.dataset.notes)


def test_a_comparison_on_floats_reports_as_it_did(tmp_path):
    folder = shutil.copytree(SPLIT / "comparison", tmp_path / "comparison")
    rows = compare.resume(folder, {"data": str(SPLIT / "floats.npz")}, measure=False).rows
    assert [list(row.top1) for row in rows] == THEN["comparison"]["top1"]


def test_a_stored_routed_graph_keeps_its_fixed_budget():
    stored = tomllib.loads((SPLIT / "floats" / "config.toml").read_text())
    stored["model"] |= {"graph": "routed", "op": "dot"}
    assert Config.from_dict(stored).model["graph"] == {"name": "routed", "exact": "sqrt"}
    spec = stored["model"] | {"graph": ["routed"]}
    weights = ga.create_model(**spec).state_dict()
    assert restore_model(spec, weights, "torch", None).blocks[0].attention.builder.exact == "sqrt"


def test_a_new_routed_run_is_not_taken_for_such_a_one(data, tmp_path):
    config = small_config(data, model__graph="routed", model__op="dot", epochs=1)
    model = resume(train(config, tmp_path).folder).model
    assert model.blocks[0].attention.builder.exact is None
