"""FlexAttention's two functions, with torch's signatures: change the import, and train on a CPU."""

import torch

if torch.__version__ < "2.6":
    raise ImportError(
        f"graphattn.flex needs torch 2.6 or newer, got {torch.__version__}; "
        "Graph.from_mask and score_mod= take the same functions"
    )

from graphattn.fronts.flex.attention import flex_attention
from graphattn.fronts.flex.block_masks import create_block_mask

__all__ = ["create_block_mask", "flex_attention"]
