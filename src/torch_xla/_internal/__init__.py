"""The private modules of PyTorch/XLA that libraries import."""
