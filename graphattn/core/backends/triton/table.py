"""The table of the Triton kernels' paths. Each family of kernels brings its own entries."""

from graphattn.core.backends.triton import tile_cases, tile_paths, topk_cases, topk_paths
from graphattn.core.backends.triton.cases import Case

PATHS = tile_paths.PATHS | topk_paths.PATHS
PRESET_CASES: tuple[Case, ...] = (*tile_cases.PRESET_CASES, *topk_cases.PRESET_CASES)
"""What `graphattn doctor` tries."""
