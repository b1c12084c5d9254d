"""The `xla` device as PyTorch sees it: plain tensors, whose kernels record ops on the engine."""
