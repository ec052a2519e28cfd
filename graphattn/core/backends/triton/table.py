"""The table of the Triton kernels' paths."""

from graphattn.core.backends.triton import check, topk_within

PATHS = check.PATHS | topk_within.PATHS
