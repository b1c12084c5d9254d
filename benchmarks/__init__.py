"""Measures lazyxla beside eager PyTorch and PyTorch/XLA."""
