"""Small data sets, settings and reporters for the tests of data, training and the command line."""

import signal

import numpy as np
import torch
from PIL import Image
from torch import nn

from graphattn.vision.training import Reporter, load_config

CLASSES = ("dark", "light", "stripes")
QUICK = {"epochs": 2, "batch_size": 8, "device": "cpu", "reporter": Reporter()}
TINY = {"name": "gha_nano", "depth": 1, "width": 16, "stem_channels": [8]}


class Notes(Reporter):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


class At(Reporter):
    """Does something after one step of one epoch."""

    def __init__(self, epoch, action, step=2):
        self.when, self.action = (epoch, step), action

    def step(self, epoch, epochs, step, steps, loss):
        if (epoch, step) == self.when:
            self.action()


class Items(torch.utils.data.Dataset):
    """A user's own Dataset."""

    def __init__(self, items, transform=None):
        self.items, self.transform = items, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        image, label = self.items[index]
        return self.transform(image), label


def net(outputs=3, channels=3):
    """A user's own module."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, outputs))


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def picture(label, seed=0, size=(12, 16)):
    """A noisy colour image that a model can tell from those of the other labels."""
    pixels = np.random.default_rng([label, seed]).integers(0, 60, (*size, 3))
    pixels[:: 1 + (label % 3 == 2)] += 180 * (label % 3 > 0)
    return pixels.astype(np.uint8)


def write_picture(path, label=0, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(label, seed)).save(path)
    return path


def write_folders(root, count=6, classes=CLASSES, first=0):
    for label, name in enumerate(classes):
        for number in range(count):
            write_picture(root / name / f"{number}.png", label, first + number)
    return root


def write_npz(path, train=24, test=7, classes=CLASSES):
    arrays = {"classes": np.array(classes)}
    for split, count, first in (("train", train, 0), ("test", test, train)):
        labels = np.arange(count) % len(classes)
        images = [picture(label, first + number) for number, label in enumerate(labels)]
        arrays |= {f"x_{split}": np.stack(images), f"y_{split}": labels}
    np.savez(path, **arrays)
    return path


def small_config(data, **changes):
    """A few steps of a tiny model on the `torch` back end. `a__b` stands for the setting `a.b`."""
    settings = {"data": data, "epochs": 2, "batch_size": 8, "backend": "torch", "device": "cpu"}
    if not changes.keys() & {"model", "finetune", "model__pattern", "model.pattern"}:
        settings |= {f"model.{option}": value for option, value in TINY.items()}
    settings |= {key.replace("__", "."): value for key, value in changes.items()}
    return load_config(None, {key: value for key, value in settings.items() if value is not None})


def results(run):
    """The files that an interrupted run must share, byte for byte, with an uninterrupted one."""
    return {name: (run / name).read_bytes() for name in ("metrics.jsonl", "model.safetensors")}
