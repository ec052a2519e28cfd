"""Small data sets, settings and reporters for the tests of data, training and the command line."""

import signal

import numpy as np
from PIL import Image

from graphattn.vision.training import Reporter, load_config

CLASSES = ("dark", "light", "stripes")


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


def write_folders(root, count=6, classes=CLASSES):
    for label, name in enumerate(classes):
        for number in range(count):
            write_picture(root / name / f"{number}.png", label, number)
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
    """A few steps on the `torch` back end. `a__b` stands for the setting `a.b`."""
    settings = {"data": data, "epochs": 2, "batch_size": 8, "backend": "torch", "device": "cpu"}
    return load_config(None, settings | {k.replace("__", "."): v for k, v in changes.items()})


def results(run):
    """The files that an interrupted run must share, byte for byte, with an uninterrupted one."""
    return {name: (run / name).read_bytes() for name in ("metrics.jsonl", "model.safetensors")}
