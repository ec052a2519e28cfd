import unicodedata

import numpy as np
import pytest
from PIL import Image
from samples import CLASSES, write_folders, write_picture

from graphattn.errors import InputError
from graphattn.vision.data import open_dataset
from graphattn.vision.data.dataset import draw
from graphattn.vision.data.survey import refuse_many, survey
from graphattn.vision.training import load_config
from graphattn.vision.training.preparation.task import open_task


def task(data, **settings):
    return open_task(load_config(None, {"data": data, **settings}))


def test_odd_names_are_read_and_clutter_is_not(tmp_path):
    wanted = ["café/IMG 1.JPG", "café/more/é.Png", "猫/[1] 猫.jpeg", "[red]/a.png"]
    clutter = ["café/._a.jpg", ".ipynb_checkpoints/a.png", "__MACOSX/café/a.png", "猫/.old/a.png"]
    for name in wanted + clutter:
        write_picture(tmp_path / name)
    for name in ("café/Thumbs.db", "猫/notes.txt", "README", ".DS_Store"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "empty").mkdir()
    dataset = open_dataset(tmp_path)
    images = dataset.splits["train"]
    assert dataset.classes == ("[red]", "café", "猫")
    assert images.labels.tolist() == [0, 1, 1, 2]
    assert [images.open(row).size for row in range(4)] == [(16, 12)] * 4


@pytest.mark.parametrize(
    ("train", "val", "split"),
    [
        ("train", "val", "validation"),
        ("Train", "valid", "validation"),
        ("training", "Validation", "validation"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
        ("TrainSet", "val2017", "validation"),
        ("train/train", "val/images", "validation"),
        ("wrapper/Train", "wrapper/test", "test"),
    ],
)
def test_splits_are_found(tmp_path, train, val, split):
    write_folders(tmp_path / train, 2)
    write_folders(tmp_path / val, 1, first=2)
    found = task(tmp_path)
    assert (found.classes, len(found.train), len(found.val), found.split) == (CLASSES, 6, 3, split)


def test_validation_is_preferred_to_test(tmp_path):
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        write_folders(tmp_path / split, count, first=10 * count)
    assert len(task(tmp_path).val) == 6
    with pytest.raises(InputError, match="val_fraction contradicts"):
        task(tmp_path, val_fraction=0.2)
    write_folders(tmp_path / "valid", 1)
    with pytest.raises(InputError, match="both the val split"):
        task(tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    assert open_dataset(write_folders(tmp_path, 1, ("car", "train"))).classes == ("car", "train")


@pytest.mark.parametrize(
    "other", ["bus/red/1.png", "bus/1.png", "train_bus/1.png", "test_bus/red/1.png"]
)
def test_a_folder_that_may_be_a_class_or_a_split_is_refused(tmp_path, other):
    for name in (other, "train/steam/1.png", "train/diesel/1.png"):
        write_picture(tmp_path / name)
    with pytest.raises(InputError, match=r"'train' may be a class beside '.*bus', or a split"):
        open_dataset(tmp_path)
    write_picture(tmp_path / "val/steam/1.png")
    assert f"Ignoring '{other.partition('/')[0]}'" in open_dataset(tmp_path).notes[0]


def test_classes_with_subfolders_are_not_taken_for_splits(tmp_path):
    for name in ("freight_train/old/1.png", "test_tube/glass/1.png", "car/1.png"):
        write_picture(tmp_path / name)
    assert open_dataset(tmp_path).classes == ("car", "freight_train", "test_tube")


def test_outer_folders_that_repeat_their_subfolders_are_pointed_out(tmp_path):
    for day in ("monday", "friday"):
        write_folders(tmp_path / day, 1)
    assert "If those are the classes" in open_dataset(tmp_path).notes[0]


def test_links_are_followed_to_each_folder_once(tmp_path):
    root = write_folders(tmp_path / "photos", 1, ("cat", "dog"))
    write_picture(tmp_path / "pool" / "1.png")
    links = {"cat/more": "pool", "cat/same": "pool", "cat/friend": "photos/dog", "dog/up": "photos"}
    links |= {"all": "photos", "kitty": "photos/cat", "lost": "nowhere", "../pool/loop": "pool"}
    for link, target in links.items():
        (root / link).symlink_to(tmp_path / target)
    dataset = open_dataset(root)
    assert dataset.classes == ("cat", "dog")
    assert dataset.splits["train"].items.tolist() == [b"cat/0.png", b"cat/more/1.png", b"dog/0.png"]
    for note in ("'all', 'lost'", "kitty: it is the same folder", "4 folders"):
        assert note in " ".join(dataset.notes)


def test_runs_are_no_class_and_what_is_not_an_image_is_named(tmp_path):
    write_folders(tmp_path, 1, ("a",))
    for name in ("b/1.jp2", "runs/x/curves.png", "runs/y/results.png", "z/curves.png"):
        write_picture(tmp_path / name)
    (tmp_path / "scans").mkdir()
    for name in ("runs/y/comparison.json", "scans/1.dcm", "a/2.pdf"):
        (tmp_path / name).touch()
    for run in ("runs/x", "z"):
        (tmp_path / run / "config.toml").touch()
        (tmp_path / run / "metrics.jsonl").touch()
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("a", "b")
    assert dataset.splits["train"].open(1).size == (16, 12)
    assert "'runs', 'scans', 'z'" in dataset.notes[0]
    assert "1 file not named like images: 'a/2.pdf'" in dataset.notes[1]


def test_an_unlabelled_test_folder_is_passed_over_aloud(tmp_path):
    write_folders(tmp_path / "train", 2)
    write_picture(tmp_path / "test" / "1.png")
    notes = task(tmp_path).dataset.notes
    assert "Ignoring 'test'" in notes[0]
    assert "Held out 3 of 6" in notes[1]


def test_labels_stay_right_when_validation_lacks_a_class(tmp_path):
    write_folders(tmp_path / "train", 1, ("a", "b", "é"))
    write_folders(tmp_path / "val", 1, ("b", unicodedata.normalize("NFD", "é")), first=1)
    assert task(tmp_path).val.labels.tolist() == [1, 2]


def test_an_unknown_validation_class_is_named(tmp_path):
    write_folders(tmp_path / "train", 1, ("cat", "dog"))
    write_folders(tmp_path / "val", 1, ("cat", "ferret"), first=1)
    with pytest.raises(InputError, match="'ferret', which the train split lacks"):
        task(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "has no images"),
        (["a.png"], "no class folders"),
        (["train/a.png", "test/b.png"], "a folder for each class"),
        (["train_images/a.png", "test_images/b.png"], "a folder for each class"),
        (["cat/a.png", "cat/b.png"], "two classes"),
        (["cat/a.png", "dog/b.png"], "single image"),
        (["val/cat/a.png", "val/dog/b.png"], "no train split"),
    ],
)
def test_unusable_folders(tmp_path, files, message):
    for seed, name in enumerate(files):
        write_picture(tmp_path / name, seed=seed)
    with pytest.raises(InputError, match=message):
        task(tmp_path)


def test_holding_out_is_stratified_and_seeded():
    labels = np.repeat([2, 0, 1, 3], [100, 30, 2, 1])
    held = draw(labels, 0.1, seed=1)
    assert np.bincount(labels[held]).tolist() == [3, 1, 10]
    assert np.array_equal(held, draw(labels, 0.1, seed=1))
    assert not np.array_equal(held, draw(labels, 0.1, seed=2))


def test_size_channels_and_statistics_come_from_the_images(tmp_path):
    for name, shade in (("a", 51), ("b", 153)):
        (tmp_path / name).mkdir()
        Image.new("L", (9, 5), shade).save(tmp_path / name / "grey.png")
    images = open_dataset(tmp_path).splits["train"]
    found = survey(images, images)
    assert (found.size, found.channels, found.moments[1]) == ((5, 9), 1, ((0.4,), (0.2,)))


@pytest.mark.parametrize(("allowed", "total"), [(2, 4), (5, 20), (50, 1000)])
def test_how_many_unreadable_images_are_too_many(allowed, total):
    refuse_many(["cannot read a.png"] * allowed, total)
    with pytest.raises(InputError, match=r"too many to skip(.|\n)*a\.png"):
        refuse_many(["cannot read a.png"] * (allowed + 1), total)
