"""Turns a `Graph` into a compiled program on a platform's devices. It knows arrays, but neither nodes nor tensors."""
