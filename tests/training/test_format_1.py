"""Runs written in format 1, stopped in their second epoch. Never write them again.

If one of these tests fails, users' runs have broken: mend the code, or convert old files as they
are read.
"""

import json
import shutil
from pathlib import Path

import pytest

from graphattn.models.store import load_classifier
from graphattn.training import resume

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("family", EXPECTED)
def test_the_model_loads_and_answers_as_it_did(family):
    saved = load_classifier(FIXTURES / family, backend="torch")
    logits = saved.model(saved.preprocessing.read(FIXTURES / "image.png"))
    assert saved.classes == ("dark", "light", "stripes")
    assert logits[0].tolist() == pytest.approx(EXPECTED[family]["logits"], abs=1e-4)


@pytest.mark.parametrize("family", EXPECTED)
def test_the_run_resumes_as_it_did(tmp_path, family):
    run = shutil.copytree(FIXTURES / family, tmp_path / family)
    _, last = resume(run, {"data": FIXTURES / "data.npz"}).history
    for name in ("train_loss", "val_loss"):
        assert last[name] == pytest.approx(EXPECTED[family][name], rel=1e-3)
