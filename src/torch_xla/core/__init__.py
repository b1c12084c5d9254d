"""PyTorch/XLA's `core` package."""
