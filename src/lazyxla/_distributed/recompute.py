"""Activation checkpointing, in a form that XLA does not optimise away."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lazyxla import _torch_private
from lazyxla._frontend import storage
from lazyxla._frontend.sizes.barrier import optimization_barrier_

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def recomputed(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """For a checkpoint. XLA would merge the pass that is run again with the first, and so keep the activations."""

    def behind_barrier(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        if _torch_private.is_in_backward():
            leaves = _torch_private.tree_leaves(args)
            optimization_barrier_([x for x in leaves if isinstance(x, Tensor) and storage.is_xla(x)])
        return function(*args, **kwargs)

    return behind_barrier


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module recompute its activations in the backward pass, rather than keep them."""
    forward = module.forward

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(recomputed(functools.partial(forward, **kwargs)), *args, use_reentrant=False)

    module.forward = checkpointed
    return module
