import gzip
import pickle
import struct
import tracemalloc
import urllib.error
from pathlib import Path

import numpy as np
import pytest
from samples import CLASSES, write_folders
from torchvision import datasets

from graphattn.errors import InputError
from graphattn.vision.data import named, open_dataset
from graphattn.vision.data.collection import digest

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 9, 3), dtype=np.uint8)
LABELS = np.array([1, 0, 1, 0])


def npz(tmp_path, **arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    return open_dataset(tmp_path / "set.npz").in_bytes()


def write_idx(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        for role, array in (("images", PIXELS[..., 0]), ("labels", LABELS.astype(np.uint8))):
            header = struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape)
            path = folder / f"{split}-{role}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A machine with no data sets and no network."""

    def offline(self):
        raise urllib.error.URLError("no network")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHATTN_DATA", str(tmp_path / "home"))
    monkeypatch.setattr(named, "SYSTEM_FOLDER", tmp_path / "system")
    monkeypatch.setattr(datasets.MNIST, "download", offline)
    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    return tmp_path / "home"


def test_the_shipped_sample_is_balanced():
    sample = open_dataset("fashion-sample")
    assert sample.classes == named.FASHION_CLASSES
    assert sample.splits["train"].items.shape == (6000, 28, 28, 1)
    assert np.bincount(sample.splits["train"].labels).tolist() == [600] * 10
    assert np.bincount(sample.splits["test"].labels).tolist() == [100] * 10


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"X_train": PIXELS / 255, "Y_train": LABELS.astype(float)},
        {"train_images": PIXELS.transpose(0, 3, 1, 2), "train_labels": LABELS[:, None]},
        {"images": PIXELS.astype(np.float32), "labels": np.array(["b", "a", "b", "a"])},
        {"x": PIXELS, "y": np.eye(2)[LABELS]},
        {"x": PIXELS, "y": np.array(["é".encode(), b"a"] * 2)},
        {"trainX": PIXELS, "trainY": LABELS, "x": PIXELS[:2], "y": LABELS[:2]},
        {"x": np.concatenate([PIXELS, PIXELS[:1]]), "y": [*LABELS, np.nan]},
        {"x": PIXELS.astype(np.int64), "y": LABELS * 8 + 2},
    ],
)
def test_npz_layouts(tmp_path, arrays):
    images = npz(tmp_path, **arrays).splits["train"]
    assert np.array_equal(images.items, PIXELS)
    assert np.array_equal(images.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "needs x_train.*'pictures'"),
        ({"x": PIXELS}, "has no labels"),
        ({"x": PIXELS, "y": LABELS[:3]}, "4 images but 3 labels"),
        ({"x": PIXELS.reshape(4, -1), "y": LABELS}, r"shape \(4, 135\)"),
        ({"x": PIXELS, "images": PIXELS, "y": LABELS}, "'x', 'images' mean the same"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "got nan"),
        ({"x": PIXELS, "y": np.eye(4) / 2}, "one label an image"),
        ({"x": PIXELS, "y": LABELS / 2}, "whole numbers"),
        ({"x": PIXELS, "y": LABELS + 1, "classes": ["a", "b"]}, "names 2 classes.*'2'"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "plain arrays"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        npz(tmp_path, **arrays)


@pytest.mark.parametrize("labels", [{}, {"y_test": -np.ones(4)}])
def test_unlabelled_test_images_and_unused_keys_are_noted(tmp_path, labels):
    dataset = npz(tmp_path, x_train=PIXELS, y_train=LABELS, x_test=PIXELS, x=PIXELS, **labels)
    assert list(dataset.splits) == ["train"]
    assert dataset.notes[0] == "Leaving out 4 test images without a label."
    assert dataset.notes[1].startswith("Not using 'x' in")


@pytest.mark.parametrize(
    ("labels", "names", "classes"),
    [
        ([0, 1, 2, 0], ["0", "1", "10", "2"], ("0", "1", "10")),
        ([1, 2, 3, 1], [1, 2, 3], ("1", "2", "3")),
        (["0", "1", "2", "0"], ["0", "1", "10", "2"], ("0", "1", "2")),
        ([True, False] * 2, ["no", "yes"], ("no", "yes")),
    ],
)
def test_whole_labels_are_places_in_classes(tmp_path, labels, names, classes):
    assert npz(tmp_path, x=PIXELS, y=labels, classes=names).classes == classes


def test_floats_become_bytes_without_a_copy(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2000, 3, 32, 32)).astype(np.float32)
    np.savez(tmp_path / "set.npz", x=pixels, y=np.arange(2000) % 2)
    tracemalloc.start()
    try:
        assert open_dataset(tmp_path / "set.npz").in_bytes().splits["train"].items.dtype == np.uint8
        assert tracemalloc.get_traced_memory()[1] < 1.5 * pixels.nbytes
    finally:
        tracemalloc.stop()


def test_a_folder_wins_over_a_name(home):
    write_folders(home.parent / "fashion_sample", 1)
    assert open_dataset("fashion_sample").classes == CLASSES
    write_idx(home / "mnist")
    assert open_dataset(write_idx(Path("mnist"))).source == str(home.parent / "mnist")


def test_idx_files(tmp_path):
    dataset = open_dataset(write_idx(tmp_path / "digits"))
    assert dataset.classes == ("0", "1")
    assert np.array_equal(dataset.splits["test"].items, PIXELS[..., :1])
    file = tmp_path / "digits" / "train-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"train-images.*truncated"):
        open_dataset(tmp_path / "digits")


def test_idx_files_are_named_by_their_labels_or_their_run(tmp_path, monkeypatch):
    folder, fashion = write_idx(tmp_path / "not-fashion"), named.FASHION_CLASSES[:2]
    assert open_dataset(folder).classes == ("0", "1")
    with monkeypatch.context() as patch:
        patch.setattr(named, "FASHION_LABELS", {digest(LABELS.astype(np.uint8).tobytes())})
        assert open_dataset(folder).classes == fashion
        assert open_dataset(folder, known_as=("0", "1")).classes == ("0", "1")
    assert open_dataset(folder, known_as=fashion).classes == fashion


@pytest.mark.parametrize(
    "place", ["home/fashion-mnist", "data/FashionMNIST/raw", "system/fashion-mnist"]
)
def test_a_local_copy_is_found_first(home, place):
    write_idx(home.parent / place)
    dataset = open_dataset("Fashion-MNIST")
    assert (dataset.source, dataset.classes) == ("fashion-mnist", ("T-shirt/top", "Trouser"))


@pytest.mark.parametrize("name", named.NAMED)
def test_offline_the_message_says_where_the_files_go(home, name):
    with pytest.raises(InputError, match=r"no network.*Put .*gz") as caught:
        open_dataset(name)
    assert str(caught.value).endswith(str(home / name))


def test_mnist_is_downloaded_and_never_mirrored(home, monkeypatch, capsys):
    def download(self, root, download):
        print("Downloading")
        write_idx(root / "MNIST" / "raw")

    monkeypatch.setattr(datasets.MNIST, "__init__", download)
    assert open_dataset("mnist").flip is False
    assert capsys.readouterr().out == ""


def test_cifar_is_opened_only_with_the_published_checksums(home, monkeypatch):
    folder = home / "cifar10" / datasets.CIFAR10.base_folder
    folder.mkdir(parents=True)
    batch = {"data": np.zeros((2, 3072), np.uint8), "labels": [1, 0], "label_names": ["a", "b"]}
    for name, _ in [*datasets.CIFAR10.train_list, *datasets.CIFAR10.test_list, ("batches.meta", 0)]:
        (folder / name).write_bytes(pickle.dumps(batch))
    assert named.find_named("cifar10") is None
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda path, md5: True)
    dataset = open_dataset("cifar10")
    assert (dataset.classes, dataset.splits["train"].items.shape) == (("a", "b"), (10, 32, 32, 3))


def test_a_missing_source_lists_the_names(home):
    with pytest.raises(InputError, match=r"no file or folder cifar1.*cifar100"):
        open_dataset("cifar1")
