"""Fair comparisons: one backbone, recipe and set of seeds, with only the attention varying."""

from graphattn.compare.comparison import Comparison, load_comparison
from graphattn.compare.running import compare, resume
from graphattn.compare.summary import Row, Summary

__all__ = ["Comparison", "Row", "Summary", "compare", "load_comparison", "resume"]
