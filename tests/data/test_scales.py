"""Pixels that are not bytes keep their meaning."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image
from samples import small_config

import graphattn as ga
from graphattn.vision.data import open_dataset
from graphattn.vision.images.reading import UnreadableImage, read_image
from graphattn.vision.images.scale import FULL_RANGE, Scale, Scales
from graphattn.vision.training import evaluate, train

# Bright values, then a dark image's, and the scale that they share.
CASES = [
    (np.float32, [0, 1, 1.02], [0, 0.2], Scale(0, 1)),
    (np.float32, [-0.08, 1.1], [0, 0.2], Scale(0, 1)),
    (np.float32, [-1, 1], [0.2, 0.6], Scale(-1, 1)),
    (np.float32, [-9, 270], [0, 1], Scale(0, 255)),
    (np.uint16, [0, 1023], [0, 205], Scale(0, 1023)),
    (np.uint16, [0, 4000], [0, 819], Scale(0, 4095)),
    (np.uint16, [0, 65535], [0, 1028], Scale(0, 65535)),
]


def expected(values, scale):
    return np.rint(np.interp(values, scale, (0, 255))).tolist()


def write_tiffs(root, dtype, bright, dark):
    files = {f"train/{name}/{n}.tif": bright for name in "ab" for n in (1, 2)}
    for name, values in (files | {"val/a/1.tif": dark}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.array([values], dtype)).save(root / name)
    return root


@pytest.mark.parametrize("files", [False, True])
@pytest.mark.parametrize(("dtype", "bright", "dark", "scale"), CASES)
def test_one_scale_serves_all_splits_and_is_announced(tmp_path, files, dtype, bright, dark, scale):
    x_train, x_val = np.array([[bright]], dtype), np.array([[dark]], dtype)
    np.savez(tmp_path / "set.npz", x_train=x_train, y_train=[0], x_val=x_val, y_val=[0])
    tiffs = write_tiffs(tmp_path / "tiffs", dtype, bright, dark)
    dataset = open_dataset(tiffs if files else tmp_path / "set.npz")
    for split, values in (("train", bright), ("val", dark)):
        assert np.asarray(dataset.splits[split].open(0))[0].tolist() == expected(values, scale)
    assert f"read as {scale}" in dataset.notes[0]


def test_a_split_that_was_divided_by_255_is_told_apart(tmp_path):
    pixels = np.array([[[0.0, 51, 255]]])
    np.savez(tmp_path / "set.npz", x_train=pixels / 255, y_train=[0], x_val=pixels, y_val=[0])
    dataset = open_dataset(tmp_path / "set.npz")
    assert [s.items.ravel().tolist() for s in dataset.splits.values()] == [[0, 51, 255]] * 2
    assert len(dataset.notes) == 2


def test_a_models_scale_wins_and_a_file_far_beyond_it_is_named(tmp_path):
    tiffs = write_tiffs(tmp_path / "tiffs", np.uint16, [0, 1028], [0, 257])
    np.savez(tmp_path / "set.npz", x=np.array([[[0, 1028]]], np.uint16), y=[0])
    for data in (tiffs, tmp_path / "set.npz"):
        assert open_dataset(data, FULL_RANGE).splits["train"].open(0).getpixel((1, 0)) == 4
    assert read_image(tiffs / "train/a/1.tif").getpixel((1, 0)) == 64
    with pytest.raises(UnreadableImage, match="0 to 1028, but the data's scale is 0 to 255"):
        read_image(tiffs / "train/a/1.tif", scales=Scales(Scale(0, 255)))


def test_a_model_remembers_its_scale(tmp_path):
    tiffs = write_tiffs(tmp_path / "tiffs", np.uint16, [0, 4095], [0, 819])
    outcome = train(small_config(tiffs, epochs=1, img_size=8), tmp_path / "run")
    Image.fromarray(np.array([[0, 51]], np.uint8)).save(tmp_path / "same.png")
    model = ga.load(outcome.folder)
    assert model.read_image(tiffs / "val/a/1.tif").equal(model.read_image(tmp_path / "same.png"))
    loss = evaluate(outcome.folder, tiffs / "val", backend="torch").loss
    assert loss == pytest.approx(outcome.best["val_loss"], rel=1e-4)


def test_floats_become_bytes_without_a_copy(tmp_path):
    pixels = np.random.default_rng(0).random((2000, 3, 32, 32), np.float32)
    np.savez(tmp_path / "set.npz", x=pixels, y=np.arange(2000) % 2)
    tracemalloc.start()
    try:
        open_dataset(tmp_path / "set.npz")
        assert tracemalloc.get_traced_memory()[1] < 1.5 * pixels.nbytes
    finally:
        tracemalloc.stop()
