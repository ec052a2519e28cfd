"""torch's FlexAttention, with a backward pass on a CPU and nothing to compile for a mask."""
