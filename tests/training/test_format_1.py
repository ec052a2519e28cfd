"""Runs stopped in their second epoch, and a comparison, in format 1. Never write them again.

If one of these tests fails, users' runs have broken: mend the code, or convert old files as they
are read.
"""

import json
import shutil
from pathlib import Path

import pytest

import graphattn as ga
from graphattn.vision import compare
from graphattn.vision.training import resume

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
