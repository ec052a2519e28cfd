"""Write the first images of each class of a data set as an .npz.

python scripts/make_subset.py DATA TRAIN_IMAGES TEST_IMAGES OUTPUT

The shipped sample is `fashion-mnist 600 100 graphattn/vision/data/fashion_sample.npz`.
"""

import sys

import numpy as np

from graphattn.vision.data import open_dataset

data, *counts, output = sys.argv[1:]
dataset = open_dataset(data)
arrays = {"classes": np.array(dataset.classes)}
for split, count in zip(("train", "test"), map(int, counts), strict=True):
    images = dataset.splits[split]
    firsts = [np.flatnonzero(images.labels == n)[:count] for n in range(len(dataset.classes))]
    chosen = images.subset(np.sort(np.concatenate(firsts)))
    arrays |= {f"x_{split}": chosen.items, f"y_{split}": chosen.labels}
np.savez_compressed(output, **arrays)
