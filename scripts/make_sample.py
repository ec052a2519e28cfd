"""Cut the shipped sample from Fashion-MNIST: the first 600 + 100 images of every class.

apt-get install dataset-fashion-mnist
python scripts/make_sample.py
"""

import numpy as np

from graphattn.vision.data import open_dataset
from graphattn.vision.data.sources import SAMPLE_FILE

PER_CLASS = {"train": 600, "test": 100}


def main() -> None:
    whole = open_dataset("fashion-mnist")
    arrays = {"classes": np.array(whole.classes)}
    for split, count in PER_CLASS.items():
        images = whole.splits[split]
        firsts = [np.flatnonzero(images.labels == n)[:count] for n in range(len(whole.classes))]
        sample = images.subset(np.sort(np.concatenate(firsts)))
        arrays[f"x_{split}"] = sample.items[..., 0]
        arrays[f"y_{split}"] = sample.labels.astype(np.uint8)
    np.savez_compressed(SAMPLE_FILE, **arrays)
    print(f"{SAMPLE_FILE}: {SAMPLE_FILE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
