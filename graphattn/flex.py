"""FlexAttention's two functions, with torch's signatures: change the import, and train on a CPU."""

from graphattn.fronts.flex.attention import flex_attention
from graphattn.fronts.flex.block_masks import create_block_mask

__all__ = ["create_block_mask", "flex_attention"]
