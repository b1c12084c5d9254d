"""PyTorch/XLA's `distributed` package."""
