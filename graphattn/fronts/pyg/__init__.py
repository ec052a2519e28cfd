"""PyTorch Geometric's layers, with their messages passed by the fused kernels."""
