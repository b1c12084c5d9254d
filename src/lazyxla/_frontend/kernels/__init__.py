"""Kernels written in PyTorch ops, a file for each op family."""
