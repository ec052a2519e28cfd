import functools
import math
import sys
import tomllib

import numpy as np
import pytest
import torch
from samples import Notes, results, small_config, write_folders, write_npz

import graphattn as ga
from graphattn.errors import InputError
from graphattn.vision.data.loading import Batch
from graphattn.vision.models.classifier import build_model
from graphattn.vision.models.store import load, load_classifier
from graphattn.vision.training import evaluate, load_config, resume, train
from graphattn.vision.training.learning.learner import Learner
from graphattn.vision.training.learning.plan import Plan
from graphattn.vision.training.machine.world import World
from graphattn.vision.training.preparation.resolve import resolve
from graphattn.vision.training.preparation.task import open_task
from graphattn.vision.training.storage.folder import RunFolder

CPU = World(torch.device("cpu"))


def gradients(trained, data, parts=1, **changes):
    """One step's gradients, and the learner that holds them."""
    torch.manual_seed(0)
    inputs, targets = torch.randn(7, 3, 12, 16), torch.arange(7) % 3
    config = small_config(data, accumulate=parts, **changes)
    learner = Learner(config, load_classifier(trained, backend="torch"), CPU)
    batches = zip(inputs.tensor_split(parts), targets.tensor_split(parts), strict=True)
    learner.backward([(0, Batch(*batch, [])) for batch in batches], 7)
    return [p.grad for p in learner.model.parameters() if p.requires_grad], learner


@pytest.mark.parametrize("model", ["gha_nano", "pat_nano"])
def test_it_learns_quietly_and_keeps_its_best_epoch(data, tmp_path, capfd, model):
    outcome = train(small_config(data, model=model, epochs=4), tmp_path)
    assert capfd.readouterr() == ("", "")
    assert outcome.best["val_top1"] == 100
    assert evaluate(tmp_path, backend="torch").loss == pytest.approx(
        outcome.best["val_loss"], rel=1e-3
    )


def test_the_saved_settings_repeat_the_run(trained, tmp_path):
    train(load_config(trained / "config.toml"), tmp_path)
    assert results(tmp_path) == results(trained)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"optimizer": "adamw", "lr": 0.014},
        {"schedule": "cosine"},
        {"min_lr": 1e-3},
        {"warmup": 0.5},
        {"weight_decay": 0.5},
        {"betas": [0.5, 0.9]},
        {"clip_grad": 1e-3},
        {"label_smoothing": 0.2},
        {"ema_decay": 0.9},
        {"precision": "bfloat16"},
        {"center_crop": 0.8},
        {"channels": 1},
        {"val_fraction": 0.3},
        {"augment__flip": True},
        {"model__drop_path": 0.4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_no_setting_is_ignored(data, trained, tmp_path, change):
    outcome = train(small_config(data, **change), tmp_path)
    assert outcome.history[-1]["val_loss"] != resume(trained).history[-1]["val_loss"]


def test_an_epoch_shows_every_image_once_on_some_process(data):
    config = small_config(data, batch_size=10, accumulate=2)
    plans = [Plan(config, 23, World(CPU.device, rank, 2)) for rank in range(2)]
    jobs = [[job for plan in plans for job in plan.jobs(epoch, 0)] for epoch in range(2)]
    first, second = (np.concatenate([job.rows for job in epoch]).tolist() for epoch in jobs)
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    assert len({job.seed for epoch in jobs for job in epoch}) == 2 * 3 * 4
    assert [plans[0].batch_size(step) for step in range(4)] == [8, 8, 7, 8]


@pytest.mark.parametrize(
    "changes",
    [
        {"parts": 3},
        {"grad_checkpointing": True},
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_ways_to_save_memory_or_time_keep_the_gradients(trained, data, monkeypatch, changes):
    monkeypatch.setenv("CXX", sys.executable)  # the eager back end needs no compiler
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    plain, _ = gradients(trained, data)
    changed, learner = gradients(trained, data, **changes)
    assert (learner.forward is not learner.model) == ("compile" in changes)
    torch.testing.assert_close(changed, plain, atol=1e-4, rtol=1e-3)


def test_the_average_follows_the_weights(trained, data):
    _, learner = gradients(trained, data, ema_decay=0.75)
    before = learner.model.head.bias.clone()
    learner.update(step=1000, lr=0.1)
    expected = 0.75 * before + 0.25 * learner.model.head.bias
    torch.testing.assert_close(learner.averaged.head.bias, expected)


def test_tables_biases_and_norms_do_not_decay(trained, data):
    _, learner = gradients(trained, data)
    exempt = set(learner.optimizer.param_groups[1]["params"])
    assert learner.optimizer.param_groups[1]["weight_decay"] == 0
    assert set(map(learner.model.get_parameter, learner.model.no_weight_decay())) < exempt
    assert learner.model.head.bias in exempt
    assert learner.model.head.weight not in exempt


@pytest.mark.parametrize(
    ("recipe", "preset", "side"),
    [
        ("gha", "gha_nano", 16),
        pytest.param("gha", "gha_s_7_3", 32, marks=pytest.mark.slow),
        pytest.param("gha-imagenet", "gha_s_14_7", 224, marks=pytest.mark.slow),
        pytest.param("pat", "pat_s", 224, marks=pytest.mark.slow),
    ],
)
def test_each_recipe_runs_on_its_own_preset(tmp_path, monkeypatch, recipe, preset, side):
    monkeypatch.setattr(RunFolder, "write_checkpoint", lambda *args: None)  # 600 MB for pat_s
    data = write_npz(tmp_path / "set.npz", train=2, test=1, classes=("a", "b"))
    changes = {"recipe": recipe, "data": data, "epochs": 2, "backend": "torch"}
    changes |= {"model": preset, "img_size": side} if "nano" in preset else {}
    outcome = train(load_config(None, changes), tmp_path / "run")
    saved = tomllib.loads((outcome.folder / "config.toml").read_text())
    (outcome.folder / "model.safetensors").unlink()
    assert (saved["model"]["name"], saved["img_size"]) == (preset, [side, side])
    assert all(math.isfinite(line["train_loss"]) for line in outcome.history)
    assert outcome.history[0]["val_loss"] != outcome.history[1]["val_loss"]


def test_two_classes_and_fewer_images_than_a_batch(tmp_path):
    data = write_folders(tmp_path / "images", 2, ("a", "b"))
    outcome = train(small_config(data, batch_size=64), tmp_path / "run")
    assert (outcome.best["val_count"], outcome.split) == (2, "validation")
    assert "val_top5" not in outcome.best
    assert evaluate(outcome.folder).count == 2
    assert evaluate(outcome.folder, write_folders(tmp_path / "more", 3, ("b",))).count == 3


def test_unreadable_images_are_named_once_and_counted(tmp_path):
    for split, first in (("train", 0), ("val", 2)):
        folder = write_folders(tmp_path / "images" / split, 2, first=first) / "dark"
        (folder / "empty.jpg").touch()
        (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:200])
    heard = Notes()
    outcome = train(small_config(tmp_path / "images", batch_size=1), tmp_path / "a", reporter=heard)
    assert [(line["skipped"], line["val_count"]) for line in outcome.history] == [(4, 6)] * 2
    assert sum("empty.jpg" in note for note in heard.notes) == 2
    assert sum("cut.png" in note for note in heard.notes) == 2

    for number in range(4):
        (tmp_path / "images" / "train" / "light" / f"{number}.jpg").touch()
    with pytest.raises(InputError, match="6 of 12 images"):
        train(small_config(tmp_path / "images"), tmp_path / "b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gha_nana"}, "gha_nana"),
        ({"model__dropout_path": 0.1}, "dropout_path"),
        ({"accumulate": 9}, r"accumulate \(9\)"),
        ({"augment__shift": 12}, r"augment\.shift"),
        ({"backend": "fastest"}, "fastest"),
        ({"distill__teacher": "no/such/run"}, "no run folder"),
    ],
)
def test_a_refused_training_leaves_nothing_behind(data, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(small_config(data, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_pattern_is_kept_as_data(data, tmp_path):
    file = tmp_path / "hook.txt"
    file.write_text("s U s s\n. s . .\n")
    first = train(small_config(data, model__pattern=file), tmp_path / "first").folder
    file.unlink()
    assert load(first).spec()["name"] == "pat_nano"
    second = train(load_config(first / "config.toml"), tmp_path / "second").folder
    assert results(second) == results(resume(first).folder)


def test_tensorboard(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    outcome = train(small_config(data, tensorboard=True), tmp_path)
    points = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.value for point in points] == pytest.approx(
        [line["train_loss"] for line in outcome.history]
    )


@pytest.mark.parametrize(
    ("model", "variants"),
    [
        (
            "gha_nano",
            [{}, {"readout": "max"}, {"graph": "full", "op": "dot"}, {"pattern": "cross"}],
        ),
        ("gha_nano", [{"op": "gin"}, {"op": "gin", "readout": "mean"}, {"op": "gcn"}]),
        ("pat_nano", [{}, {"pattern": "window(2)"}, {"pattern": ["octagon", "cross"]}]),
    ],
)
def test_under_one_seed_variants_start_alike_wherever_they_can(data, model, variants):
    def first_weights(seed, options):
        torch.manual_seed(seed)
        config = small_config(data, model={"name": model, **options})
        return resolve(config, open_task(config))[1].model.state_dict()

    first, *others = (first_weights(0, options) for options in variants)
    for other in others:
        shared = [key for key in first if key in other and first[key].shape == other[key].shape]
        assert len(shared) > 30
        assert [key for key in shared if not first[key].equal(other[key])] == []
    assert not first["head.weight"].equal(first_weights(1, variants[0])["head.weight"])


def test_create_model_reads_a_pattern_from_a_file_but_a_stored_model_cannot(tmp_path):
    (tmp_path / "my.py").write_text("from graphattn.patterns import cross\nknight = cross()\n")
    named = f"{tmp_path / 'my.py'}:knight"
    spec = ga.create_model("pat_nano", pattern=named).spec()
    assert spec == ga.create_model("pat_nano", pattern="cross").spec()
    with pytest.raises(InputError, match="unknown pattern"):
        build_model(**spec | {"pattern": named})
