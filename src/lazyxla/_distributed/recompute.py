"""Activation checkpointing of a whole module."""

import functools
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module recompute its activations in the backward pass, rather than keep them."""
    forward = module.forward

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    module.forward = checkpointed
    return module
