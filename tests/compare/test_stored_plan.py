"""A comparison's results all come from one plan, one set of images and one teacher."""

import shutil

import pytest
from samples import small_config, write_folders, write_picture

from graphattn.errors import InputError
from graphattn.vision.compare import compare, load_comparison, resume
from graphattn.vision.compare.folder import ComparisonFolder
from graphattn.vision.training import train
from graphattn.vision.training.storage.provenance import Provenance

SMALL = {"epochs": 1, "model.depth": 1, "model.width": 16, "backend": "torch"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("graphattn.vision.viz.curves.draw_curves", lambda *args: None)
    monkeypatch.setattr("graphattn.vision.compare.running.write_reports", lambda summary: None)
    photos = write_folders(tmp_path / "photos")
    return train(small_config(photos, **SMALL), tmp_path / "run").folder


def test_fine_tuned_variants_validate_on_the_runs_split_and_keep_their_seeds(run, tmp_path):
    settings = {"finetune": run, "epochs": 1, "backend": "torch", "seeds": 2}
    comparison = load_comparison(None, ["default", "attention_dropout=0.1"], settings)
    folder = compare(comparison, tmp_path / "out", measure=False).folder
    files = [run / "split.safetensors", *folder.glob("*/*/split.safetensors")]
    held = [Provenance.read(file).splits["val"].tolist() for file in files]
    assert held == [held[0]] * 5
    assert resume(folder, {"seeds": 1}, measure=False).seeds == (0,)
    assert ComparisonFolder(folder).read_plan().seeds == (0, 1)


def test_changed_images_or_another_teacher_are_refused(run, tmp_path):
    photos, folder = tmp_path / "photos", tmp_path / "out"
    settings = SMALL | {"data": photos, "distill.teacher": run, "seeds": 1}
    comparison = load_comparison(None, ["default", "full"], settings)
    compare(comparison, folder, measure=False)

    write_picture(photos / "dark" / "0.png", seed=99)
    with pytest.raises(InputError, match="other images"):
        compare(comparison, folder)
    with pytest.raises(InputError, match="not the data"):
        resume(folder)
    write_picture(photos / "dark" / "0.png")
    shutil.copy(next(folder.glob("full-*/*/model.safetensors")), run)
    for again in (lambda: compare(comparison, folder), lambda: resume(folder)):
        with pytest.raises(InputError, match="another teacher"):
            again()
    shutil.rmtree(run)
    assert len(resume(folder, measure=False).rows) == 2
