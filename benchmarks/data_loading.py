"""How many images one core loads and augments a second, with the recipe `gha`.

python benchmarks/data_loading.py DATA
"""

import functools
import sys

import numpy as np
import torch

from graphattn.cli.heap import keep_freed_memory
from graphattn.support.timing import seconds_of
from graphattn.vision.data import augment, open_dataset
from graphattn.vision.data.loading import Batches, Job
from graphattn.vision.images.preprocessing import Preprocessing
from graphattn.vision.training import load_config

STEPS = 60
WARM_UP_STEPS = 10

keep_freed_memory()
torch.set_num_threads(1)
config = load_config(None, {"recipe": "gha", "augment.flip": True})
dataset, view = open_dataset(sys.argv[1]), Preprocessing((32, 32), (0.5,) * 3, (0.25,) * 3)
images = dataset.splits["train"]
batches = Batches(images, view, augment.Augmenter(config.augment, view, len(dataset.classes)))
seconds = []
for step in range(STEPS):
    rows = np.random.default_rng(step).integers(len(images), size=config.batch_size)
    seconds.append(seconds_of(functools.partial(batches.__getitem__, Job(rows, step))))
print(f"{config.batch_size / np.mean(seconds[WARM_UP_STEPS:]):,.0f} images a second")
