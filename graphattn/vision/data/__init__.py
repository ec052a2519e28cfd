"""Labelled images: finding them, reading them and serving them in augmented batches."""

from graphattn.vision.data.dataset import Dataset
from graphattn.vision.data.sources import open_dataset

__all__ = ["Dataset", "open_dataset"]
