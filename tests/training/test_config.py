import pytest
import torch

from graphattn.core.tensors.devices import pick_device
from graphattn.errors import InputError
from graphattn.vision.training import load_config
from graphattn.vision.training.learning.optimizer import learning_rate
from graphattn.vision.training.settings.files import parse_assignment

CLEAN = 'data = "my/train/pets"\nlr = 0.01\n[model]\nop = "gcn"\n[augment]\nflip = false\n'


def read(tmp_path, text, encoding="utf-8", **changes):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "c.toml", changes)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("/", "\\"), "utf-8"),
        (CLEAN.replace("/", "\\\\"), "utf-8"),
        (CLEAN.replace("/", "\\").replace('"', "'"), "utf-8"),
        (CLEAN.replace("lr", "LR").replace("[model]", "[Model]"), "utf-8"),
        (CLEAN.replace("0.01", "0.01;"), "utf-8"),
        ("Pets, second try\n\n" + CLEAN, "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, text, encoding):
    config = read(tmp_path, text, encoding)
    assert (config.data, config.lr, config.model) == ("my/train/pets", 0.01, {"op": "gcn"})
    assert config.augment.flip is False


def test_flags_beat_the_file_which_beats_the_recipe(tmp_path):
    config = read(tmp_path, 'recipe = "gha-imagenet"\nepochs = 7\n' + CLEAN, lr=0.5)
    assert (config.lr, config.epochs, config.batch_size) == (0.5, 7, 128)
    assert config.model == {"name": "gha_s_14_7", "op": "gcn"}
    assert (config.augment.flip, config.augment.rand_augment) == (False, 9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "unknown setting 'epoch'.*Did you mean 'epochs'"),
        ("[augment]\nmixupp = 1", "'augment.mixupp'.*Did you mean 'augment.mixup'"),
        ("[solver]\nlr = 1", "unknown setting 'solver'"),
        ("epochs: 3\nlr = 1", "line 1.*'epochs: 3'"),
        ("lr = 0,001", "line 1.*'lr = 0,001'"),
        ("\n", "is empty"),
        ("just some words", "not TOML"),
        ("lr = 1\nLR = 2", "lr is set twice"),
        ("lr = nan", "lr: .*finite"),
        ("epochs = 0", "epochs: .*got 0"),
        ("epochs = true", "epochs: .*got True"),
        ("img_size = 100000", "img_size: .*4096"),
        ('precision = "half"', "precision: .*'float16', got 'half'"),
        ('recipe = "swin"', "unknown recipe 'swin'; choose from gha, gha-imagenet, pat"),
        ("lr = 1e-4\nmin_lr = 1e-3", "min_lr .* above lr"),
        ("[distill]\nalpha = 0.3", "distill.teacher is missing"),
        ("label_smoothing = 0.1\n[distill]\nteacher = 'a'\nalpha = 1", "label_smoothing"),
        ("[model]\nnum_classes = 3", "model.num_classes cannot be set"),
    ],
)
def test_wrong_settings_are_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("size", ["12x20", "12×20", [12, 20], (12, 20)])
def test_image_sizes(size):
    assert load_config(None, {"img_size": size}).img_size == (12, 20)
    assert load_config(None, {"img_size": 12}).img_size == (12, 12)


def test_assignments():
    assert parse_assignment("model.op=gcn") == ("model.op", "gcn")
    assert parse_assignment("betas = [0.9, 0.95]") == ("betas", [0.9, 0.95])
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_assignment("compile")


def test_warm_up_then_cosine():
    config = load_config(None, {"schedule": "cosine", "lr": 1.0, "min_lr": 0.2, "warmup": 0.2})
    rates = [learning_rate(config, step, 10) for step in (0, 1, 2, 6, 10)]
    assert rates == pytest.approx([0.5, 1, 1, 0.6, 0.2])


@pytest.mark.parametrize(
    ("gpus", "mps", "local_rank", "expected"),
    [
        (2, False, None, "cuda:0"),
        (2, False, 1, "cuda:1"),
        (0, True, None, "mps"),
        (0, True, 0, "cpu"),
        (0, False, None, "cpu"),
    ],
)
def test_the_best_device_is_picked(monkeypatch, gpus, mps, local_rank, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert str(pick_device("auto", local_rank)) == expected


@pytest.mark.parametrize(("name", "local_rank"), [("gpu", None), ("cuda:99", None), ("cuda:0", 1)])
def test_an_unusable_device_is_named(name, local_rank):
    with pytest.raises(InputError, match=name):
        pick_device(name, local_rank)
