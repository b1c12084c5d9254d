"""Runs PyTorch's OpInfo database on the device, against the CPU."""
