"""PyTorch/XLA's `debug` package."""
