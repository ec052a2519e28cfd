"""What reading data costs a training, in time and in memory.

python benchmarks/data_loading.py time DATA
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
    from graphattn.data.loading import Batches
    from graphattn.training import Reporter, load_config, train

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
        case ["memory"]:
            for count in (10_000, 100_000):
                print(f"{count:,} files: {peak_memory(count):.0f} MB", flush=True)
        case _:
            sys.exit(__doc__)
