"""`ga.train` and `ga.save`, with the caller's own data and models."""

import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from samples import CLASSES, QUICK, TINY, At, ctrl_c, net, picture, results, write_picture
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphattn as ga
from graphattn.errors import InputError
from graphattn.vision.data.torch_datasets import read_torch_datasets
from graphattn.vision.models.store import save
from graphattn.vision.training import Reporter, Stopped, evaluate, predict
from graphattn.vision.training.api import train


def chw(pixels):
    return torch.from_numpy(pixels).permute(2, 0, 1)


class Pictures(torch.utils.data.Dataset):
    """The images of `write_npz`."""

    classes = CLASSES

    def __init__(self, form=Image.fromarray, count=24, first=0):
        self.form, self.count, self.first = form, count, first

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.form(picture(index % 3, self.first + index)), index % 3


def shaken(pixels):
    """A transform that draws from all three generators."""
    return np.roll(pixels, random.randrange(3) + np.random.randint(3) + int(torch.rand(()) * 3), 1)


def test_a_pair_of_datasets_trains_as_the_same_file_does(trained, tmp_path):
    outcome = train(
        TINY,
        (Pictures(), Pictures(count=7, first=24)),
        tmp_path,
        backend="torch",
        workers=0,
        **QUICK,
    )
    assert results(outcome.folder) == results(trained)
    assert (outcome.model.classes, len(outcome.history)) == (CLASSES, 2)
    with pytest.raises(InputError, match=r"trained on a torch Dataset.*--data"):
        evaluate(tmp_path)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        chw,
        lambda pixels: chw(pixels) / 255,
        lambda pixels: chw(pixels).numpy() / 255,
        lambda pixels: pixels.astype(np.int64),
        lambda pixels: Image.fromarray(pixels).convert("RGBA"),
    ],
)
def test_every_form_of_image_means_the_same_pixels(trained, tmp_path, form):
    read = ga.load(trained).read_image
    torch.testing.assert_close(read(form(picture(2))), read(write_picture(tmp_path / "a.png", 2)))


def test_labels_may_be_names_or_tensors_and_images_any_size(tmp_path):
    items = [(picture(n % 2, n, (10 + n, 12)), ["dog", "cat"][n % 2]) for n in range(8)]
    outcome = train("pat_nano", items, tmp_path, img_size=8, backend="torch", **QUICK)
    assert outcome.model.classes == ("cat", "dog")
    tensors = TensorDataset(torch.rand(4, 5, 5), torch.tensor([[1], [0], [1], [0]]))
    read = read_torch_datasets(tensors, ["b", "a"])
    assert (read.classes, read.splits["train"].labels.tolist()) == (("b", "a"), [1, 0, 1, 0])


def test_a_module_is_trained_in_place_and_the_process_left_as_it_was(tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        return (
            handlers,
            torch.get_num_threads(),
            repr(generators[:2]),
            generators[2].tolist(),
        )

    module = net()
    before, threads = state(), set(threading.enumerate())
    with torch.no_grad():
        outcome = train(module, Pictures(shaken), tmp_path, threads=3, **QUICK | {"epochs": 8})
    assert state() == before
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)  # a closed queue's feeder ends in its own time
        assert not thread.is_alive(), thread.name
    assert outcome.model is module
    assert all(p.grad is None and not p._backward_hooks for p in module.parameters())
    assert outcome.history[-1]["train_loss"] < outcome.history[0]["train_loss"]
    torch.testing.assert_close(ga.load(tmp_path, model=net()).state_dict(), module.state_dict())
    with pytest.raises(InputError, match=r"a Sequential of your own.*model=Sequential"):
        ga.load(tmp_path)


def test_random_transforms_differ_by_epoch_and_resume_to_the_same_bytes(tmp_path):
    opened = []
    data = Pictures(lambda pixels: opened.append(1) or shaken(pixels))
    train(net(), data, tmp_path / "whole", workers=0, **QUICK)
    first = len(opened)
    with pytest.raises(Stopped):
        train(net(), data, tmp_path / "run", resume=True, **QUICK | {"reporter": At(2, ctrl_c, 1)})
    with pytest.raises(InputError, match="has none of the images that the run held out"):
        train(net(), Pictures(first=1), resume=tmp_path / "run", reporter=Reporter())
    train(net(), data, tmp_path / "run", resume=True, **QUICK)
    assert results(tmp_path / "run") == results(tmp_path / "whole")
    opened.clear()
    train(net(), data, tmp_path / "short", workers=0, **QUICK | {"epochs": 1})
    assert first - len(opened) == len(data)


@pytest.mark.parametrize("graph", [{"pattern": "cross"}, {"graph": ga.TopK(4)}])
def test_the_same_call_with_flags_and_tables_resumes(data, tmp_path, graph):
    model = {"name": "PAT-nano", "drop_path": 0.1}
    settings = graph | {"img_size": 8, "augment": {"flip": False}, "backend": "torch"}
    first, again = (train(model, data, tmp_path, resume=True, **settings, **QUICK) for _ in "ab")
    assert first.history == again.history
    assert again.model.spec()["drop_path"] == 0.1


@pytest.mark.parametrize(
    "make",
    [
        lambda: ga.create_model("pat_nano", num_classes=3, img_size=(12, 16), backend="torch"),
        lambda: pytest.importorskip("timm").create_model("test_resnet", num_classes=3),
    ],
)
def test_a_known_module_makes_a_run_that_stands_alone(data, tmp_path, make):
    outcome = train(make(), data, tmp_path, img_size=(12, 16), **QUICK)
    assert evaluate(
        tmp_path, backend=getattr(outcome.model, "backend", "auto")
    ).loss == pytest.approx(outcome.best["val_loss"], rel=1e-3)
    inputs = outcome.model.read_image(picture(1))
    torch.testing.assert_close(ga.load(tmp_path)(inputs), outcome.model(inputs), atol=1e-4, rtol=0)


def test_a_notebook_shows_progress_in_place(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr("graphattn.vision.training.progress.SECONDS_BETWEEN_UPDATES", 0)
    train(net(), data, tmp_path, epochs=1, batch_size=8)
    shown, errors = capsys.readouterr()
    assert (shown.count("\r"), errors) == (3, "")
    assert "top-1" in shown.split("\r")[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": net(5)}, r"3 classes.*\(1, 3\) logits.*\(1, 5\)"),
        ({"model": nn.Linear}, "a name or an nn.Module"),
        ({"pattern": "cross"}, "model.pattern cannot apply to a module"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"grad_checkpointing": True}, "set_grad_checkpointing"),
        ({"data": DataLoader(Pictures())}, "give its .dataset"),
        ({"data": []}, "length above 0"),
        ({"data": [picture(0)] * 3}, r"item 0 .* must be \(image, label\)"),
        ({"data": [(picture(0), 0.5)] * 3}, "whole number or a name, got 0.5"),
        ({"data": [("a.png", 0)] * 3}, "PIL image.*got str"),
        ({"data": [(np.zeros((6, 7, 8)), 0)] * 3}, "may have 6 bands or 8"),
        ({"data": [(np.full((6, 6), np.nan), 0)] * 3}, "got nan"),
        ({"classes": ["a", "b"]}, "label 2 is not among the 2 classes"),
    ],
)
def test_mistakes_are_named_and_leave_no_folder(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        train(
            **{"model": net(), "data": Pictures(), "output": tmp_path / "run"} | arguments | QUICK
        )
    assert not (tmp_path / "run").exists()


def test_a_saved_model_loads_and_predicts(tmp_path):
    model, file = (
        ga.create_model("gha_nano", num_classes=3, backend="torch"),
        tmp_path / "a" / "m.st",
    )
    save(model, file, classes=CLASSES, preprocessing={"mean": 0.5, "std": 0.25})
    assert model.training
    loaded = ga.load(file, backend="torch")
    assert (loaded.preprocessing.size, loaded.preprocessing.std) == ((32, 32), (0.25,) * 3)
    logits = model.eval()(loaded.read_image(picture(1)))
    (prediction,), _ = predict(file, [write_picture(tmp_path / "a.png", 1)], backend="torch")
    assert prediction.label == CLASSES[logits.argmax()]
    save(loaded, tmp_path / "again.st")
    assert (tmp_path / "again.st").read_bytes() == file.read_bytes()
    with pytest.raises(InputError, match="3 outputs"):
        save(model, file, classes=["a", "b", "b"])
    with pytest.raises(InputError, match="std other than 0"):
        save(model, file, preprocessing={"std": [1, 1]})
