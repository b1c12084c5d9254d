"""Activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., object], *args: Any, use_reentrant: bool = True, **kwargs: Any) -> Any:
    """PyTorch's `checkpoint`, with PyTorch/XLA's default for `use_reentrant`."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)
