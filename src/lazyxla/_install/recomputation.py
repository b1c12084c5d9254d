"""The patches of `torch.utils.checkpoint`. Under `torch.compile`, the region's gradient gets the barrier instead."""

from collections.abc import Callable
from typing import Any

import torch

from lazyxla._frontend.recomputing import behind_a_barrier


def checkpoint(original: Callable[..., object], function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    """For the part of a checkpoint that is given the function to call again."""
    return original(function if torch.compiler.is_compiling() else behind_a_barrier(function), *args, **kwargs)


def reentrant_checkpoint(original: Callable[..., object], ctx: Any, *args: object) -> object:
    outputs = original(ctx, *args)
    ctx.run_function = behind_a_barrier(ctx.run_function)
    return outputs
