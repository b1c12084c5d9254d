"""PyTorch/XLA's `test` package."""
