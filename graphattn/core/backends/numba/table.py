"""The table of the CPU kernels' paths. Each family of kernels brings its own entries."""

from graphattn.core.backends.numba import edge_paths, tile_paths, topk_paths, within

PATHS = tile_paths.PATHS | topk_paths.PATHS | edge_paths.PATHS | within.PATHS
