"""`GRU` is `torch.nn.GRU`, which on the device already is one loop in the program."""

from torch.nn import GRU

__all__ = ["GRU"]
