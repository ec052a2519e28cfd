"""The table of the CPU kernels' paths. Each family of kernels brings its own entries."""

from graphattn.core.backends.numba import block_paths, edge_paths, topk_paths, within

PATHS = block_paths.PATHS | topk_paths.PATHS | edge_paths.PATHS | within.PATHS
