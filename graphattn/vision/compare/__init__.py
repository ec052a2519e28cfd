"""Fair comparisons: one backbone, recipe and set of seeds, with only the attention varying."""

from graphattn.vision.compare.comparison import Comparison, load_comparison
from graphattn.vision.compare.running import compare, resume
from graphattn.vision.compare.summary import Row, Summary

__all__ = ["Comparison", "Row", "Summary", "compare", "load_comparison", "resume"]
