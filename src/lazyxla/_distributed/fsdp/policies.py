"""Which modules to wrap, and activation checkpointing for them."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lazyxla import _torch_private
from lazyxla._frontend import storage
from lazyxla._frontend.sizes import barrier


def always_wrap_policy(module: nn.Module, recurse: bool, unwrapped_params: int) -> bool:
    """Wraps every module that can be called."""
    return recurse or not isinstance(module, nn.ModuleList | nn.ModuleDict)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Collection[type[nn.Module]]
) -> bool:
    """Wraps the modules of these classes."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Collection[type[nn.Module]] = (nn.MultiheadAttention,),
    exclude_wrap_modules: Collection[type[nn.Module]] = (nn.ModuleList, nn.ModuleDict),
) -> bool:
    """Wraps the modules that have at least `min_num_params` parameters outside inner wrappers.

    Nothing inside one of `force_leaf_modules` is wrapped, since those use their children's parameters directly.
    """
    barred = force_leaf_modules if recurse else exclude_wrap_modules
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(barred))


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a checkpoint. XLA would merge the pass that is run again with the first, and so keep the activations."""

    def behind_barrier(*args: Any, **kwargs: Any) -> Any:
        if _torch_private.is_in_backward():
            barrier.optimization_barrier_(
                [x for x in _torch_private.tree_leaves(args) if isinstance(x, Tensor) and storage.is_xla(x)]
            )
        return function(*args, **kwargs)

    return behind_barrier


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module recompute its activations in the backward pass, rather than keep them."""
    forward = module.forward

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(recomputed(functools.partial(forward, **kwargs)), *args, use_reentrant=False)

    module.forward = checkpointed  # type: ignore[method-assign]
    return module
