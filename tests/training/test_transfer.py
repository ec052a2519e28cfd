"""Fine-tuning, distillation and timm's models."""

from dataclasses import replace

import pytest
import torch
from samples import CLASSES, Notes, results, small_config, write_npz

from graphattn.errors import InputError
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.models.store import load, load_classifier
from graphattn.vision.training import evaluate, load_config, resume, train
from graphattn.vision.training.learning.distill import Teacher
from graphattn.vision.training.settings.config import Distill

CPU = torch.device("cpu")
FROZEN = {"lr": 1e-12, "epochs": 1}


def test_fine_tuning_on_the_same_classes_starts_from_the_same_model(data, trained, tmp_path):
    train(small_config(data, finetune=trained, model__drop_path=0.3, **FROZEN), tmp_path / "a")
    torch.testing.assert_close(load(tmp_path / "a").state_dict(), load(trained).state_dict())
    train(load_config(tmp_path / "a" / "config.toml"), tmp_path / "b")
    assert results(tmp_path / "b") == results(tmp_path / "a")


def test_fine_tuning_with_new_classes_and_another_size(trained, tmp_path):
    data = write_npz(tmp_path / "new.npz", classes=("x", "y"))
    train(small_config(data, finetune=trained, img_size="20x28", **FROZEN), tmp_path / "run")
    old, new = load_classifier(trained), load_classifier(tmp_path / "run")
    assert new.classes == ("x", "y")
    assert new.preprocessing == replace(old.preprocessing, size=(20, 28))
    assert new.model(torch.zeros(1, 3, 20, 28)).shape == (1, 2)
    kept = [name for name, weight in old.model.named_parameters() if weight.ndim == 4]
    torch.testing.assert_close(*(each.model.get_parameter(kept[0]) for each in (old, new)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "pat_nano"}, "model.name = 'pat_nano' contradicts finetune"),
        ({"channels": 1}, "channels = 1 contradicts the model"),
        ({"model__op": "gin"}, "cannot fine-tune .* with op"),
    ],
)
def test_fine_tuning_refuses_another_architecture(data, trained, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(small_config(data, finetune=trained, **change), tmp_path)


def test_the_distillation_loss_matches_classes_by_name(trained):
    torch.manual_seed(0)
    source = load_classifier(trained)
    student = replace(source, classes=("stripes", "dark"))
    teacher = Teacher(Distill(teacher=str(trained), alpha=0.25, tau=2), student, CPU)
    inputs, logits = torch.randn(5, 3, 12, 16), torch.randn(5, 2)
    p, q = (source.model(inputs)[:, [2, 0]] / 2).softmax(1), (logits / 2).softmax(1)
    expected = 0.75 * 3 + 0.25 * 4 * (p * (p / q).log()).sum() / 5
    torch.testing.assert_close(teacher.blend(torch.tensor(3.0), logits, inputs), expected)
    with pytest.raises(InputError, match="was not trained on 'dots'"):
        Teacher(teacher.settings, replace(source, classes=("dark", "dots")), CPU)


def test_the_teacher_sees_its_own_kind_of_input(trained):
    source = load_classifier(trained)
    student = replace(source, preprocessing=Preprocessing((6, 8), (0.1,), (0.5,)))
    seen = Teacher(Distill(teacher=str(trained)), student, CPU).logits(torch.ones(1, 1, 6, 8))
    expected = source.model(source.preprocessing.standardize(torch.full((1, 3, 12, 16), 0.6)))
    torch.testing.assert_close(seen, expected, atol=1e-3, rtol=1e-3)


def test_distilling_from_a_run_changes_the_loss(data, trained, tmp_path):
    outcome = train(small_config(data, distill__teacher=trained), tmp_path)
    assert outcome.history[0]["train_loss"] != resume(trained).history[0]["train_loss"]


def test_distilling_from_timm(data, tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    create, classes = timm.create_model, [1000, len(CLASSES)]

    def without_download(name, pretrained):
        assert pretrained
        return create(name, num_classes=classes.pop(0))

    monkeypatch.setattr(timm, "create_model", without_download)
    config = small_config(data, distill__teacher="timm/test_resnet", epochs=1)
    with pytest.raises(InputError, match="has 1,000 classes and the data 3"):
        train(config, tmp_path)
    assert train(config, tmp_path).history[0]["train_loss"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "timm/test_resnet", "ema_decay": 0.9},
        {"model": "timm/test_vit", "model__patch_size": 4, "precision": "float16"},
    ],
)
def test_a_timm_baseline_is_a_run_like_any_other(data, tmp_path, settings):
    pytest.importorskip("timm")
    outcome = train(small_config(data, backend="auto", **settings), tmp_path / "a")
    assert evaluate(outcome.folder).loss == pytest.approx(outcome.best["val_loss"], rel=0.01)
    assert resume(outcome.folder).history == outcome.history
    other = write_npz(tmp_path / "new.npz", classes=("x", "y"))
    train(small_config(other, backend="auto", finetune=outcome.folder), tmp_path / "b")
    assert load(tmp_path / "b")(torch.zeros(1, 3, 12, 16)).shape == (1, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "timm/resnet188"}, "nearest are resnet18"),
        ({"model__checkpoint_path": "weights.pth"}, "unknown option.*checkpoint_path"),
        ({"model__patch_size": 4}, "cannot be built with.*patch_size"),
        ({"model": "timm/inception_v3"}, "cannot run with img_size 12×16"),
        ({"backend": "numba"}, "backend 'numba' cannot apply"),
    ],
)
def test_what_a_timm_baseline_cannot_take(data, tmp_path, changes, message):
    pytest.importorskip("timm")
    settings = {"model": "timm/test_resnet", "backend": "auto"} | changes
    with pytest.raises(InputError, match=message):
        train(small_config(data, **settings), tmp_path)


@pytest.mark.parametrize("patterns", [("octagon", "cross"), ("window(4)", "shifted_window(4)")])
def test_another_pattern_starts_fresh_bias_tables_and_says_so(data, tmp_path, patterns):
    heard, (first, second) = Notes(), patterns
    old = train(small_config(data, model__pattern=first, epochs=1), tmp_path / "a")
    config = small_config(data, finetune=old.folder, model__pattern=second, **FROZEN)
    before = old.model.state_dict()
    after = train(config, tmp_path / "b", reporter=heard).model.state_dict()
    changed = [
        k
        for k, v in after.items()
        if v.shape != before[k].shape or (v - before[k]).abs().max() > 1e-6
    ]
    assert len(changed) == 3
    assert all("bias.tables" in key for key in changed)
    assert any("3 fresh bias tables" in note for note in heard.notes)


def test_a_run_can_be_frozen_under_a_new_head(trained, tmp_path):
    data = write_npz(tmp_path / "new.npz", classes=("x", "y"))
    model = train(small_config(data, finetune=trained, freeze=True), tmp_path / "run").model
    before = load(trained).state_dict()
    changed = [key for key, value in model.state_dict().items() if not value.equal(before[key])]
    assert changed == ["head.weight", "head.bias"]
