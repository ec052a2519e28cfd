"""The table of the CPU kernels' paths. Each family of kernels brings its own entries."""

from graphattn.backends.numba import tile_paths, topk_paths

PATHS = tile_paths.PATHS | topk_paths.PATHS
