"""A model sees the user's values, in training and afterwards."""

import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from samples import (
    CLASSES,
    QUICK,
    TINY,
    Items,
    Notes,
    net,
    picture,
    small_config,
    write_folders,
    write_picture,
)
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import graphattn as ga
from graphattn.errors import InputError
from graphattn.vision.data.torch_datasets import read_torch_datasets
from graphattn.vision.training import evaluate, predict, resume, train
from graphattn.vision.training.learning.learner import Learner
from graphattn.vision.training.preparation.resolve import resolve
from graphattn.vision.training.preparation.task import open_task

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
LABELS = torch.arange(12) % 3
NORMALIZE = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


@pytest.fixture
def seen(monkeypatch):
    """The images of the training steps, as the model gets them."""
    images, loss = [], Learner._loss
    monkeypatch.setattr(Learner, "_loss", lambda s, x, y: images.extend(x) or loss(s, x, y))
    return images


def among(images, wanted, tolerance=0.0):
    distances = (torch.stack(images)[:, None] - wanted).abs().flatten(2).amax(2)
    return bool(distances.amin(1).max() <= tolerance)


def start(data, module=None, steps=None, **settings):
    """The settings and the preprocessing that a training would take."""
    is_path = not hasattr(data, "__len__")
    config = small_config(data if is_path else None, **settings)
    if module is not None:
        config = config.model_copy(update={"model": {}, "backend": "auto"})
    task = open_task(config, None if is_path else read_torch_datasets(data, None))
    config, classifier = resolve(config, task, None, module, steps)
    return config, classifier.preprocessing


@pytest.mark.parametrize(("low", "high"), [(0, 0.001), (-1.55, 1.55), (0, 1), (-900, 3000)])
def test_floats_reach_a_module_as_the_dataset_gave_them(tmp_path, seen, low, high):
    images = low + (high - low) * torch.rand(12, 3, 30, 34)
    model = ga.train(net(), TensorDataset(images, LABELS), tmp_path, **QUICK).model
    assert among(seen, images)
    assert torch.equal(model.read_image(images[0])[0], images[0])


@pytest.mark.parametrize("low", [-0.4, 0])
def test_a_pretrained_backbone_gets_floats_that_are_normalised_once(tmp_path, seen, low):
    module, images = (
        pytest.importorskip("timm").create_model("test_resnet", num_classes=3),
        low + torch.rand(12, 3, 8, 8) / 2,
    )
    ga.train(module, TensorDataset(images, LABELS), tmp_path, pretrained=True, img_size=8, **QUICK)
    published = transforms.Normalize(*map(module.pretrained_cfg.get, ("mean", "std")))
    assert among(seen, images if low else published(images), 1e-6)


@pytest.mark.parametrize(("low", "high"), [(0, 0.001), (0, 1), (-1.55, 1.55)])
def test_a_preset_normalises_pixels_and_no_other_floats(low, high):
    images = low + (high - low) * torch.rand(12, 3, 8, 8)
    _, view = start(TensorDataset(images, LABELS))
    inputs = torch.cat([*map(view.read, images)])
    if low:
        assert torch.equal(inputs, images)
    else:
        assert [inputs.mean(), inputs.std()] == pytest.approx([0, 1], abs=0.05)


@pytest.mark.parametrize("files", [False, True])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.float32, 0, 0.001),
        (np.float32, -1.55, 1.55),
        (np.uint16, 0, 4095),
        (np.int32, -1e3, 3e3),
    ],
)
def test_arrays_and_files_are_standardised_at_full_precision(tmp_path, files, dtype, low, high):
    values = np.random.default_rng(0).uniform(low, high, (12, 20, 30)).astype(dtype)
    np.savez(tmp_path / "set.npz", x=values, y=LABELS)
    paths = [tmp_path / "set" / str(n % 3) / f"{n}.tif" for n in range(12)]
    for path, image in zip(paths, values, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    _, view = start(tmp_path / ("set" if files else "set.npz"))
    assert view.mean + view.std == pytest.approx(
        (values.mean(), values.std()), abs=(high - low) / 50
    )
    expected = torch.tensor((values[0] - view.mean[0]) / view.std[0]).float()
    torch.testing.assert_close(view.read(paths[0] if files else values[0])[0, 0], expected)


def test_a_run_on_numbers_scores_resumes_and_refuses_photographs(tmp_path):
    values = np.stack([picture(n % 3, n) for n in range(12)]) * 3.1 - 200
    np.savez(tmp_path / "set.npz", x=values, y=LABELS)
    config = small_config(tmp_path / "set.npz", augment={"rand_augment": 9, "random_crop": True})
    outcome = train(config, tmp_path / "run")
    loss = evaluate(outcome.folder, backend="torch").loss
    assert loss == pytest.approx(resume(outcome.folder).best["val_loss"], rel=1e-4)
    with pytest.raises(InputError, match=r"a\.png has 8-bit pixels.*preprocessing="):
        predict(outcome.folder, [write_picture(tmp_path / "a.png")])


@pytest.mark.parametrize("form", [lambda x: x / 255, np.float32, np.int64])
def test_bytes_in_another_type_train_as_bytes(tmp_path, form):
    pixels = np.stack([picture(n % 3, n) for n in range(12)])
    np.savez(tmp_path / "a.npz", x=pixels, y=LABELS)
    np.savez(tmp_path / "b.npz", x=form(pixels), y=LABELS)
    (_, plain), (_, other) = start(tmp_path / "a.npz"), start(tmp_path / "b.npz")
    for image in (pixels[0], form(pixels[0])):
        torch.testing.assert_close(other.read(image), plain.read(pixels[0]))


def test_a_model_of_pixels_refuses_other_numbers(trained):
    with pytest.raises(InputError, match=r"run from .* but the model takes pixels from 0 to 1"):
        ga.load(trained).read_image(torch.randn(3, 8, 8))


def test_eval_reads_files_as_the_transform_did(tmp_path):
    for split, first in (("train", 0), ("val", 50)):
        for n in range(first, first + 24):
            (folder := tmp_path / split / CLASSES[n % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture(n % 3, n) // 4 + 20).save(folder / f"{n}.png")
    pair = [
        ImageFolder(tmp_path / split, transforms.Compose(NORMALIZE)) for split in ("train", "val")
    ]
    outcome = ga.train(TINY, pair, tmp_path / "run", backend="torch", **QUICK | {"epochs": 10})
    scores = evaluate(outcome.folder, tmp_path / "val", backend="torch")
    assert (outcome.best["val_top1"], scores.top1) == (100, 100)
    assert scores.loss == pytest.approx(outcome.best["val_loss"], rel=1e-3)
    assert torch.equal(outcome.model.read_image(pair[0][0][0])[0], pair[0][0][0])


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.Resize((8, 10)), *NORMALIZE],
        [transforms.Resize(6), transforms.CenterCrop(4), *NORMALIZE],
        [transforms.Resize((12, 12)), transforms.CenterCrop(8), transforms.ToTensor()],
        [v2.Grayscale(), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.3], [0.1])],
    ],
)
def test_the_steps_are_read_from_the_transform(tmp_path, steps):
    data = ImageFolder(write_folders(tmp_path, 4), transforms.Compose(steps))
    _, view = start(data, net(channels=len(data[0][0])))
    image, file = data[11][0], data.samples[11][0]
    assert torch.equal(view.read(image)[0], image)
    torch.testing.assert_close(view.read(file)[0], image, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.CenterCrop(8), transforms.ToTensor()],
        [transforms.ToTensor(), lambda x: 2 * x - 1],
    ],
)
def test_files_are_refused_where_the_steps_are_unknown(tmp_path, steps):
    data = ImageFolder(write_folders(tmp_path, 4), transforms.Compose(steps))
    with pytest.raises(InputError, match=r"not known.*preprocessing=\{'mean'"):
        start(data)[1].read(data.samples[0][0])


@pytest.mark.parametrize("upright", [False, True])
def test_photographs_are_turned_only_if_the_dataset_turned_them(tmp_path, upright):
    exif = Image.Exif()
    exif[0x0112] = 3
    for file in write_folders(tmp_path / "set", 4).glob("*/*"):
        Image.open(file).copy().save(file, exif=exif)
    how = {"loader": lambda path: ImageOps.exif_transpose(Image.open(path))} if upright else {}
    data = ImageFolder(tmp_path / "set", transforms.Compose(NORMALIZE), **how)
    model = ga.train(TINY, data, tmp_path / "run", backend="torch", **QUICK).model
    images, labels = next(iter(torch.utils.data.DataLoader(data, 12)))
    for given in (data.samples[0][0], Image.open(data.samples[0][0])):
        torch.testing.assert_close(model.read_image(given)[0], images[0])
    loss = torch.nn.functional.cross_entropy(model(images), labels).item()
    assert evaluate(tmp_path / "run", data.root, backend="torch").loss == pytest.approx(loss, 1e-4)
    assert read_torch_datasets(data, None).splits["train"].varies == upright  # a loader may draw


def test_preprocessing_states_the_steps(tmp_path):
    file, normalize = write_picture(tmp_path / "a.png", 1), transforms.Compose(NORMALIZE)
    data = [(normalize(picture(n % 3, n)), n % 3) for n in range(12)]
    steps = {"mean": MEAN, "std": STD}
    model = ga.train(net(), data, tmp_path / "run", preprocessing=steps, **QUICK).model
    torch.testing.assert_close(model.read_image(file)[0], normalize(picture(1)))
    assert torch.equal(model.read_image(data[0][0])[0], data[0][0])
    with pytest.raises(InputError, match="preprocessing cannot change"):
        ga.train(net(), data, resume=tmp_path / "run", preprocessing={"mean": 0})
    with pytest.raises(InputError, match="may have been through that mean and std or not"):
        start(TensorDataset(torch.rand(12, 3, 8, 8), LABELS), net(), steps)


@pytest.mark.parametrize("bands", [2, 4, 13])
@pytest.mark.parametrize("form", ["tensors", "bytes", "npz"])
def test_every_band_counts(tmp_path, bands, form):
    labels = torch.arange(24) % 2
    images = torch.randint(100, (24, bands, 16, 16), dtype=torch.uint8)
    images[:, -1] += 150 * labels.byte().view(-1, 1, 1)  # only the last band tells
    images = images / 255 if form == "tensors" else images
    np.savez(tmp_path / "set.npz", x=images, y=labels)
    data = tmp_path / "set.npz" if form == "npz" else TensorDataset(images, labels)
    _, view = start(data)
    restored = view.restore(view.read(images[1]))[0] * (1 if form == "tensors" else 255)
    torch.testing.assert_close(restored, images[1].float(), atol=1e-3, rtol=0)
    if bands == 4:
        outcome = ga.train(TINY, data, tmp_path / "run", backend="torch", **QUICK | {"epochs": 6})
        assert outcome.best["val_top1"] == 100
        with pytest.raises(InputError, match="has 3 bands, and the model takes 4"):
            outcome.model.read_image(picture(0))


def test_images_are_mirrored_only_on_request(data, tmp_path):
    assert not start(data)[0].augment.flip
    assert start(data, augment__flip=True)[0].augment.flip
    assert start(data, recipe="gha")[0].augment.flip is True
    np.savez(tmp_path / "grey.npz", x=np.random.default_rng(0).random((12, 8, 8)), y=LABELS)
    assert start(tmp_path / "grey.npz", recipe="gha")[0].augment.flip is False


@pytest.mark.parametrize("draw", [random.random, np.random.default_rng(0).random])
def test_a_rare_transform_is_not_frozen(tmp_path, seen, draw):
    calls = itertools.count()

    def rarely(image):  # never in the first pass
        return image + 9 if next(calls) > 12 and draw() < 0.5 else image

    ga.train(
        net(),
        Items([*zip(torch.rand(12, 3, 8, 8) - 1, LABELS, strict=True)], rarely),
        tmp_path,
        workers=0,
        **QUICK,
    )
    assert 0 < sum(image.max() > 5 for image in seen) < len(seen)


def test_any_colour_file_makes_a_colour_model(tmp_path, monkeypatch):
    monkeypatch.setattr("graphattn.vision.data.survey.SAMPLE_SIZE", 2)
    for file in write_folders(tmp_path, 6).glob("*/*"):
        if file.parts[-2:] != ("light", "3.png"):
            Image.open(file).convert("L").save(file)
    assert start(tmp_path)[1].channels == 3


def test_bytes_and_16_bits_share_a_batch(tmp_path, seen):
    for number in range(8):
        (folder := tmp_path / "set" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        grey = np.full((8, 8), 10 * number, np.uint8)
        Image.fromarray(grey * np.uint16(257) if number < 4 else grey).save(
            folder / f"{number}.png"
        )
    view = train(
        small_config(tmp_path / "set"), tmp_path / "run", reporter=Notes()
    ).model.preprocessing
    levels = (view.restore(torch.stack(seen)) * 25.5).flatten()
    torch.testing.assert_close(levels, levels.round(), atol=1e-3, rtol=0)
    assert levels.min() < 4 <= levels.max()
