"""A score comes from images that shaped neither the weights nor the choice of them."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from samples import (
    CLASSES,
    QUICK,
    Items,
    Notes,
    net,
    picture,
    small_config,
    write_folders,
    write_npz,
)
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import graphattn as ga
from graphattn.errors import InputError
from graphattn.vision.data.torch_datasets import read_torch_datasets
from graphattn.vision.training import evaluate, resume, train
from graphattn.vision.training.learning.scoring import Scorer
from graphattn.vision.training.preparation.task import open_task
from graphattn.vision.training.storage.provenance import Provenance


def held_out(run):
    return set(Provenance.read(run / "split.safetensors").splits["val"][:, 0].tolist())


def trained_on(run):
    return set(Provenance.read(run / "split.safetensors").seen.tolist())


@pytest.mark.parametrize(("settings", "kept"), [({}, 3), ({"val_fraction": 0.3}, 1)])
def test_no_epoch_is_chosen_on_a_test_split(data, tmp_path, monkeypatch, settings, kept):
    score, losses, epochs = Scorer.score, [], itertools.count()

    def ever_worse(*args):
        scores = score(*args)
        losses.append(scores.loss)
        scores.predictions[:] = (scores.labels + (next(epochs) > 0)) % 3
        return scores

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "score", ever_worse)
        outcome = train(small_config(data, epochs=3, **settings), tmp_path)
    assert [line["val_top1"] for line in outcome.history] == [100, 0, 0]
    assert outcome.best["epoch"] == resume(tmp_path).best["epoch"] == kept
    assert evaluate(tmp_path, backend="torch").loss == pytest.approx(losses[kept - 1], rel=1e-4)


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("both", [False, True])
def test_copies_of_scored_images_are_left_out_of_training(tmp_path, split, both):
    write_folders(tmp_path / "set" / "train", 5)
    write_folders(tmp_path / "set" / split, 2)
    if both:
        write_folders(tmp_path / "set" / {"val": "test", "test": "val"}[split], 1)
    config, heard = small_config(tmp_path / "set", epochs=1), Notes()
    assert {name[-5:] for name in open_task(config).train.items} == {b"2.png", b"3.png", b"4.png"}
    outcome = train(config, tmp_path / "run", reporter=heard)
    assert "Leaving out 6 train images with a copy in the val or test split." in heard.notes
    assert resume(outcome.folder).history == outcome.history
    assert evaluate(outcome.folder, split=split, backend="torch", reporter=heard).count == 6
    assert not any("Warning" in note or "changed" in note for note in heard.notes)


def test_a_drawn_validation_also_keeps_the_test_split_apart(tmp_path):
    write_folders(tmp_path / "set" / "train", 5)
    write_folders(tmp_path / "set" / "test", 2)
    outcome = train(small_config(tmp_path / "set", epochs=1, val_fraction=0.3), tmp_path / "run")
    assert len(trained_on(outcome.folder)) == 6
    assert resume(outcome.folder).history == outcome.history


def test_a_class_that_is_all_copies_is_refused(tmp_path):
    for split in ("train", "val"):
        write_folders(tmp_path / split, 2)
    with pytest.raises(InputError, match=r"every training image of 'dark', .* has a copy"):
        open_task(small_config(tmp_path))


def test_copies_are_found_behind_two_transforms(tmp_path):
    shaken = transforms.Compose([transforms.ColorJitter(0.5), transforms.ToTensor()])
    pair = [
        ImageFolder(write_folders(tmp_path / name, count), transform)
        for name, count, transform in (("a", 4, shaken), ("b", 1, transforms.ToTensor()))
    ]
    assert len(open_task(small_config(None), read_torch_datasets(pair, None)).train) == 9


@pytest.mark.parametrize("wrap", [lambda m: m, torch.nn.Sequential, lambda m: m[:]])
def test_a_loaded_model_is_validated_on_what_its_run_never_saw(tmp_path, wrap):
    items = [(picture(n % 3, n), n % 3) for n in range(70)]
    first = ga.train(net(), items[10:], tmp_path / "a", **QUICK).folder
    before, model = trained_on(first), wrap(ga.load(first, model=net()))
    shutil.rmtree(first)
    second = ga.train(model, items, tmp_path / "b", val_fraction=0.15, seed=1, **QUICK).folder
    assert len(held_out(second)) >= 9
    assert not held_out(second) & before
    assert before < trained_on(second)


def test_a_run_that_comes_through_timm_is_known_too(tmp_path):
    timm, _ = map(pytest.importorskip, ("timm", "graphattn.timm"))
    items = [(picture(n % 3, n), n % 3) for n in range(30)]
    first = ga.train("pat_nano", items, tmp_path / "a", backend="torch", **QUICK).folder
    weights = {"pretrained_cfg_overlay": {"file": str(first / "model.safetensors")}}
    model = timm.create_model("pat_nano", pretrained=True, backend="torch", **weights)
    second = ga.train(model, items, tmp_path / "b", seed=1, **QUICK).folder
    assert held_out(second) == held_out(first)


def test_a_run_on_a_dataset_knows_the_files_behind_it(tmp_path):
    photos, heard = write_folders(tmp_path / "photos", 5), Notes()
    ga.train("pat_nano", ImageFolder(photos), tmp_path / "run", backend="torch", **QUICK)
    evaluate(tmp_path / "run", photos, backend="torch", reporter=heard)
    assert any("12 of the 15 images are training images" in note for note in heard.notes)


def brighter(pixels, draw):
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255 * (0.8 + 0.2 * float(draw()))


OWN_GENERATOR = np.random.default_rng(0)


class Jittered(Items):
    """Each of 30 images five times, with the jitter in `__getitem__`."""

    def __getitem__(self, index):
        return brighter(picture(index % 30 % 2, index % 30), self.draw), index % 30 % 2


@pytest.mark.parametrize("where", ["item", "transform"])
def test_copies_under_a_random_jitter_are_held_out_together(where):
    copies = [(picture(n % 30 % 2, n % 30), n % 30 % 2) for n in range(150)]
    data = Items(copies, lambda pixels: brighter(pixels, OWN_GENERATOR.random))
    if where == "item":
        data = Jittered(copies)
        data.draw = lambda: torch.rand(())
    task = open_task(small_config(None), read_torch_datasets(data, None))
    trained, held = ({*(part.items[:, 0] % 30).tolist()} for part in (task.train, task.val))
    assert (len(task.val), trained & held) == (20, set())


def test_copies_that_cannot_be_told_are_not_divided():
    data = Jittered(range(150))
    data.draw = OWN_GENERATOR.random
    with pytest.raises(InputError, match=r"differs each time.*give a pair of Datasets"):
        read_torch_datasets(data, None)
    assert list(read_torch_datasets((data, data), None).splits) == ["train", "val"]


@pytest.mark.parametrize("classes", [None, ["x", "y", "z"]])
def test_the_classes_of_datasets_are_matched_by_name(tmp_path, classes):
    whole = ImageFolder(write_folders(tmp_path / "train", 2))
    part = ImageFolder(write_folders(tmp_path / "val", 2, CLASSES[1:]))
    pair = read_torch_datasets((whole, Subset(part, [0, 3])), classes)
    assert pair.classes == tuple(classes or CLASSES)
    assert pair.splits["val"].labels.tolist() == [1, 2]
    numbered = read_torch_datasets((list(whole), part), CLASSES)
    assert numbered.splits["val"].labels.tolist() == [1, 1, 2, 2]
    joined = read_torch_datasets(ConcatDataset([whole, part]), classes)
    assert joined.splits["train"].labels.tolist() == [0, 0, 1, 1, 2, 2, 1, 1, 2, 2]


def test_labels_that_were_renumbered_do_not_keep_their_old_names(tmp_path):
    class Reversed(ImageFolder):
        def find_classes(self, directory):
            return list(CLASSES), {name: 2 - place for place, name in enumerate(CLASSES)}

    root = write_folders(tmp_path / "train", 1)
    assert read_torch_datasets(Reversed(root), None).classes == CLASSES[::-1]
    merged = ImageFolder(root, target_transform=lambda label: int(label == 2))
    assert read_torch_datasets(merged, None).classes == ("0", "1")
    part = write_folders(tmp_path / "val", 1, CLASSES[1:])
    pair = ImageFolder(root), ImageFolder(part, target_transform=lambda label: label + 1)
    assert read_torch_datasets(pair, None).splits["val"].labels.tolist() == [1, 2]


def test_wrappers_that_hide_other_classes_are_refused(tmp_path):
    whole, part = (
        Items(ImageFolder(write_folders(tmp_path / name, 1, classes)), np.asarray)
        for name, classes in (("train", CLASSES), ("val", CLASSES[1:]))
    )
    assert read_torch_datasets((whole, whole), None).classes == ("0", "1", "2")
    with pytest.raises(InputError, match="give each of your own an attribute `classes`"):
        read_torch_datasets((whole, part), None)
    whole.classes, part.classes = CLASSES, CLASSES[1:]
    assert read_torch_datasets((whole, part), None).splits["val"].labels.tolist() == [1, 2]


def test_a_model_keeps_its_own_order_of_the_same_classes(data, tmp_path):
    model = net()
    model.classes = ("stripes", "dark", "light")
    outcome = ga.train(model, data, tmp_path, **QUICK | {"epochs": 12})
    logits = model(model.read_image(picture(1, 99)))
    assert (model.classes, logits.argmax()) == (("stripes", "dark", "light"), 2)
    assert ga.train(net(), data, resume=tmp_path, reporter=Notes()).history == outcome.history


def test_eval_asks_for_the_names_of_numbered_classes(trained, tmp_path):
    numbered = write_npz(tmp_path / "set.npz", classes=("0", "1", "2"))
    with pytest.raises(InputError, match=r"only numbers.*'dark'.*--classes"):
        evaluate(trained, numbered)
    scores = evaluate(trained, numbered, classes=CLASSES[::-1], backend="torch")
    assert scores.labels.tolist() == [2, 1, 0, 2, 1, 0, 2]
    with pytest.raises(InputError, match=r"names 2 labels, counted from 0, but .* has '2'"):
        evaluate(trained, numbered, classes=CLASSES[:2])
