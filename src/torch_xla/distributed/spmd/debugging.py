"""Tables of the devices that hold each part of a tensor."""

import torch

from lazyxla.spmd import sharding_text
from lazyxla.spmd import visualize_sharding as _draw


def visualize_sharding(sharding: str, use_color: bool = True) -> str:
    """Prints and returns a table for XLA's text of a sharding. It is plain text, so `use_color` cannot matter."""
    return _draw(sharding)


def visualize_tensor_sharding(t: torch.Tensor, use_color: bool = True) -> str:
    """Prints and returns a table of the devices that hold each part of the tensor."""
    return visualize_sharding(sharding_text(t), use_color)
