"""Activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from lazyxla._distributed.recompute import recomputed


def checkpoint(function: Callable[..., object], *args: Any, use_reentrant: bool = True, **kwargs: Any) -> Any:
    """PyTorch's `checkpoint`, with a barrier that keeps XLA from merging the second forward pass with the first."""
    return torch.utils.checkpoint.checkpoint(recomputed(function), *args, use_reentrant=use_reentrant, **kwargs)
