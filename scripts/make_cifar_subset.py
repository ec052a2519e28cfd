"""Write the first 1,000 training and 300 test images of each class of CIFAR-10 as an .npz.

python scripts/make_cifar_subset.py [OUTPUT [DATA]]

DATA is what `--data` takes; by default `cifar10`, which is downloaded.
"""

import sys

import numpy as np

from graphattn.vision.data import open_dataset

EACH_CLASS = {"train": 1000, "test": 300}


def main(output: str = "cifar10-subset.npz", data: str = "cifar10") -> None:
    dataset = open_dataset(data)
    arrays = {"classes": np.array(dataset.classes)}
    for split, count in EACH_CLASS.items():
        images = dataset.splits[split]
        firsts = [np.flatnonzero(images.labels == n)[:count] for n in range(len(dataset.classes))]
        chosen = images.subset(np.sort(np.concatenate(firsts)))
        arrays |= {f"x_{split}": chosen.items, f"y_{split}": chosen.labels}
    np.savez_compressed(output, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
