"""What reading data costs a training, in time and in memory.

python benchmarks/data_loading.py time DATA
python benchmarks/data_loading.py rate DATA
python benchmarks/data_loading.py memory
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

STEPS = 60
WARM_UP_STEPS = 10


def share_of_step(data: str) -> None:
    """Train `gha_nano` without workers, so that no loading hides behind the step."""
    from graphattn.vision.data.loading import Batches
    from graphattn.vision.training import Reporter, load_config, train

    loading, ends = [], []
    make_batch = Batches.__getitem__

    def timed(self, job):
        start = time.perf_counter()
        batch = make_batch(self, job)
        loading.append(time.perf_counter() - start)
        return batch

    class Clock(Reporter):
        def step(self, *counts):
            ends.append(time.perf_counter())
            if len(ends) == STEPS:
                raise TimeoutError

    Batches.__getitem__ = timed
    for name, recipe in (("default", {}), ("recipe gha", {"recipe": "gha"})):
        loading.clear()
        ends.clear()
        config = load_config(None, recipe | {"model": "gha_nano", "data": data, "workers": 0})
        with tempfile.TemporaryDirectory() as folder:
            try:
                train(config, folder, reporter=Clock())
            except TimeoutError:
                step = np.diff(ends[WARM_UP_STEPS - 1 :]).mean()
                load = np.mean(loading[WARM_UP_STEPS:])
                print(f"{name}: {load * 1e3:.1f} of {step * 1e3:.0f} ms a step, {load / step:.1%}")


def images_a_second(data: str) -> None:
    """Batches of recipe `gha` on one core."""
    import torch

    from graphattn.cli.heap import keep_freed_memory
    from graphattn.vision.data import augment, open_dataset
    from graphattn.vision.data.loading import Batches, Job
    from graphattn.vision.images.preprocessing import Preprocessing
    from graphattn.vision.training import load_config

    keep_freed_memory()
    torch.set_num_threads(1)
    config = load_config(None, {"recipe": "gha", "augment.flip": True})
    dataset, view = open_dataset(data), Preprocessing((32, 32), (0.5,) * 3, (0.25,) * 3)
    images = dataset.splits["train"]
    batches = Batches(images, view, augment.Augmenter(config.augment, view, len(dataset.classes)))
    seconds = []
    for step in range(STEPS):
        rows = np.random.default_rng(step).integers(len(images), size=config.batch_size)
        start = time.perf_counter()
        batches[Job(rows, step)]
        seconds.append(time.perf_counter() - start)
    print(f"{config.batch_size / np.mean(seconds[WARM_UP_STEPS:]):,.0f} images a second")


def peak_memory(count: int) -> float:
    """MB at the peak of a whole epoch over `count` JPEG files, with a very small model."""
    with tempfile.TemporaryDirectory() as folder:
        for label in range(100):
            content = io.BytesIO()
            pixels = np.random.default_rng(label).integers(0, 256, (64, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(content, "JPEG")
            parent = Path(folder, "images", f"n{label:08}")
            parent.mkdir(parents=True)
            for number in range(count // 100):
                (parent / f"{parent.name}_{number}.JPEG").write_bytes(content.getvalue())
        flags = (
            "--data images --epochs 1 --img-size 32 --workers 0 --backend torch --model pat_nano"
        )
        tiny = "--set model.patch=16 --set model.depths=[1,1] --set model.heads=[1,1]"
        command = [sys.executable, "-m", "graphattn", "train", *flags.split(), *tiny.split()]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the training failed")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["time", data]:
            share_of_step(data)
        case ["rate", data]:
            images_a_second(data)
        case ["memory"]:
            for count in (10_000, 100_000):
                print(f"{count:,} files: {peak_memory(count):.0f} MB", flush=True)
        case _:
            sys.exit(__doc__)
