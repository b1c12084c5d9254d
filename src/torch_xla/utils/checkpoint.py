"""Activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from lazyxla._distributed.fsdp.policies import recomputed


def checkpoint(function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any) -> Any:
    """PyTorch's, with a barrier that keeps XLA from merging the second forward pass with the first."""
    return torch.utils.checkpoint.checkpoint(recomputed(function), *args, use_reentrant=use_reentrant, **kwargs)
