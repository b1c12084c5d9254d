"""Tells a tensor that has a slot of its own from one that only wraps or stands in for such a tensor."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lazyxla._frontend.storage import PLAIN_TYPES


def is_plain(x: Tensor) -> bool:
    """False under tracing, `torch.func` and forward-mode differentiation, which know only PyTorch's own ops."""
    return type(x) in PLAIN_TYPES and torch.func.debug_unwrap(x) is x and forward_ad.unpack_dual(x).tangent is None
