"""PyTorch/XLA's `utils` package."""
