"""A validation score never comes from training images, and success means success."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from samples import CLASSES, Notes, results, small_config, write_folders, write_picture

from graphattn.errors import InputError
from graphattn.vision.models.store import load_classifier
from graphattn.vision.training import evaluate, load_config, predict, resume, train
from graphattn.vision.training.preparation.task import open_task
from graphattn.vision.training.storage.folder import RunFolder

QUICK = {"epochs": 1, "model__depth": 1, "model__width": 16}


def names(images):
    return {name.decode() for name in images.items}


def scored(run, data=None, **how):
    heard = Notes()
    scores = evaluate(run, data, backend="torch", reporter=heard, **how)
    return (scores.count, pytest.approx(scores.loss, rel=1e-4)), "\n".join(heard.notes)


@pytest.fixture
def photos(tmp_path):
    return write_folders(tmp_path / "photos", 10)


@pytest.fixture
def run(photos, tmp_path):
    return train(small_config(photos, val_fraction=0.2, **QUICK), tmp_path / "run").folder


@pytest.fixture
def held(photos):
    return names(open_task(small_config(photos, val_fraction=0.2)).val)


def test_the_score_survives_additions_renames_edits_and_a_move(run, photos, held, tmp_path):
    before, _ = scored(run)
    assert before[0] == 6
    write_picture(photos / "dark" / "00.png", 0, 99)
    assert scored(run)[0] == before
    for number, file in enumerate(sorted(photos.glob("light/*"))):
        file.rename(file.with_name(f"{20 - number}.png"))
    for file in photos.glob("stripes/*"):
        Image.open(file).copy().save(file, compress_level=0)
    score, notes = scored(run)
    assert score == before
    assert "1 image added, 10 images edited" in notes
    moved = photos.rename(tmp_path / "moved")
    assert scored(run, moved)[0] == before
    (moved / min(held)).unlink()
    score, notes = scored(run, moved)
    assert score[0] == 5
    assert "held out 6 images; 5 are there now" in notes


def test_the_score_survives_a_reordered_table_or_array(photos, tmp_path):
    rows = [f"{file.relative_to(tmp_path)},{file.parent.name}" for file in photos.glob("*/*")]
    pixels = np.stack([Image.open(tmp_path / row.split(",")[0]) for row in rows])
    labels = np.array([row.split(",")[1] for row in rows])

    def write(step):
        (tmp_path / "set.csv").write_text("\n".join(["path,label", *rows[::step]]))
        np.savez(tmp_path / "set.npz", x=pixels[::step], y=labels[::step])

    write(1)
    runs = [
        train(small_config(tmp_path / f"set.{kind}", **QUICK), tmp_path / kind).folder
        for kind in ("csv", "npz")
    ]
    before = [scored(run)[0] for run in runs]
    write(-1)
    assert [scored(run)[0] for run in runs] == before
    np.savez(tmp_path / "set.npz", x=pixels // 2, y=labels)
    with pytest.raises(InputError, match="none of the images that the run held out"):
        evaluate(runs[1])


def test_training_images_that_reach_a_scored_split_are_left_out_or_counted(
    run, photos, held, tmp_path
):
    before, _ = scored(run)
    leaked = min({f"dark/{number}.png" for number in range(10)} - held)
    shutil.copytree(photos, tmp_path / "divided" / "train")
    for name in (*held, leaked):
        (tmp_path / "divided" / "val" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "divided" / "train" / name).rename(tmp_path / "divided" / "val" / name)
    score, notes = scored(run, tmp_path / "divided")
    assert score == before
    assert "Leaving out 1 val image that the run trained on" in notes
    assert "1 of the 7 images are training images" in scored(run, tmp_path / "divided" / "val")[1]


def test_other_images_under_the_same_names_are_all_scored(run, tmp_path):
    for number in range(10):
        write_picture(tmp_path / "other" / "dark" / f"{number}.png", 0, 50 + number)
    score, notes = scored(run, tmp_path / "other")
    assert score[0] == 10
    assert "8 of the images have the names of training images" in notes


def test_a_run_without_a_record_is_checked_by_its_checksum(run, photos, held, tmp_path):
    before, _ = scored(run)
    RunFolder(run).split.unlink()
    score, notes = scored(run, shutil.copytree(photos, tmp_path / "copy"))
    assert (score, "Warning" in notes) == (before, False)
    assert (
        names(open_task(small_config(photos, finetune=run, seed=1, val_fraction=0.2)).val) == held
    )
    write_picture(photos / "dark" / "00.png", 0, 99)
    assert "differs from the data that" in scored(run)[1]
    RunFolder(run).checkpoint.unlink()
    assert "cannot be checked" in scored(run)[1]


@pytest.mark.parametrize("setting", ["finetune", "distill__teacher"])
def test_a_run_that_learns_from_another_validates_on_what_that_never_saw(
    run, photos, held, tmp_path, setting
):
    config = small_config(photos, seed=1, epochs=1, val_fraction=0.5, **{setting: run})
    assert names(open_task(config).val) == held
    second = train(config, tmp_path / "second").folder
    if setting == "finetune":
        shutil.rmtree(run)
    assert names(open_task(small_config(photos, seed=2, finetune=second)).val) < held
    assert resume(second).best["val_count"] == scored(second)[0][0] == 6


def test_copies_are_held_out_together(photos, tmp_path):
    for file in list(photos.glob("*/*")):
        shutil.copy(file, file.with_name(f"{file.stem} copy.png"))
    task = open_task(small_config(photos))
    assert len(task.val) == 6
    assert not {name.replace(" copy", "") for name in names(task.val)} & names(task.train)


def test_fine_tuning_alone_takes_the_runs_data_crop_and_flip(photos, tmp_path):
    first = small_config(photos, center_crop=0.8, augment__flip=True, **QUICK)
    run = train(first, tmp_path / "first").folder
    settings = {"finetune": run, "epochs": 1, "backend": "torch"}
    heard = Notes()
    train(load_config(None, settings), tmp_path / "second", reporter=heard)
    config = RunFolder(tmp_path / "second").read_config()
    assert (config.data, config.center_crop, config.augment.flip) == (str(photos), 0.8, True)
    assert "training images: dark 9, light 9, stripes 9." in "\n".join(heard.notes)
    lone = shutil.copy(run / "model.safetensors", tmp_path)
    with pytest.raises(InputError, match="give --data"):
        train(load_config(None, settings | {"finetune": lone}), tmp_path / "third")


def test_a_lost_model_file_is_restored(run):
    before = results(run)
    for lose in (RunFolder(run).model.unlink, RunFolder(run).model.touch):
        RunFolder(run).model.write_bytes(b"cut")
        lose()
        resume(run)
        assert results(run) == before


def test_a_lost_model_from_an_earlier_epoch_is_an_error(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained, tmp_path / "run"))
    header, tensors = folder.read_checkpoint()
    header["progress"]["kept"] = 1
    folder.write_checkpoint((header, tensors))
    folder.model.unlink()
    with pytest.raises(InputError, match="past the best epoch, 1"):
        resume(folder.path)
    assert load_classifier(folder.path / "last-epoch.safetensors").classes == CLASSES


def test_a_resume_refuses_another_teacher(run, photos, trained, tmp_path):
    student = train(small_config(photos, distill__teacher=run, **QUICK), tmp_path / "student")
    shutil.copy(trained / "model.safetensors", run)
    with pytest.raises(InputError, match="teacher is not the model"):
        resume(student.folder)


def test_predictions_in_batches_are_those_of_single_images(trained, tmp_path):
    files = [write_picture(tmp_path / f"{n:02}.png", n % 3, n) for n in range(70)]
    files.pop(3).write_bytes(b"")
    found, problems = predict(trained, [tmp_path], backend="torch")
    assert ([each.path for each in found], len(problems)) == (list(map(str, files)), 1)
    saved = load_classifier(trained, backend="torch")
    for row in (0, 3, 68):
        with torch.no_grad():
            probability, label = saved.model(saved.preprocessing.read(files[row])).softmax(1).max(1)
        assert found[row][1:] == (CLASSES[label], pytest.approx(probability.item(), abs=1e-4))
