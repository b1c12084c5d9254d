"""Fully sharded data parallelism."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

import lazyxla
from lazyxla import _torch_private
from lazyxla._containers import tensors_in
from lazyxla._distributed import groups
from lazyxla.distributed import FullyShardedDataParallel, checkpoint_module
from lazyxla.distributed import consolidate_checkpoints as consolidate_sharded_model_checkpoints

__all__ = [
    "XlaFullyShardedDataParallel",
    "apply_xla_patch_to_nn_linear",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
]

#: Each replaces a part of the work by a dummy, or prints what PyTorch/XLA's wrapper does.
_DEBUG_OPTIONS = """_debug_print _debug_dummy_forward_pass _debug_dummy_all_gather_op _debug_dummy_all_reduce_op
    _debug_dummy_reduce_scatter_op _debug_dummy_optimization_barrier_op"""


def apply_xla_patch_to_nn_linear(
    module: nn.Module, patched_function: Callable[[nn.Linear, Tensor], Tensor] | None = None
) -> nn.Module:
    """Gives the module's `nn.Linear` layers `patched_function(layer, input)` as their `forward`, and returns it.

    With no function there is nothing to patch: `linear` is already one op, which keeps its input's dimensions and
    saves no copy of its weight.
    """
    for layer in module.modules():
        if patched_function is not None and type(layer).forward is nn.Linear.forward:
            layer.forward = MethodType(patched_function, layer)
    return module


class XlaFullyShardedDataParallel(FullyShardedDataParallel):
    """`lazyxla.distributed.FullyShardedDataParallel`, plus those options of PyTorch/XLA's that cannot matter here.

    Sharding always runs at once, a gather always waits for the module's input, and each wrapper's collectives
    are always combined by size and work on flat rows. `sharding_rank` and `sharding_world_size` follow from the groups,
    and are only checked. Shards are padded no more than the ranks need, whatever `_shard_size_multiple` is, and
    `linear` needs no patch. `_debug_msg` cannot matter, as it labels only the output of `_debug_print`.

    Args:
        sync_on_finalization: end the step after each backward pass. `mark_step_on_finalization` is its older name.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        optimization_barrier_in_forward: bool = True,
        optimization_barrier_in_backward: bool = True,
        sync_on_finalization: bool = False,
        *,
        mark_step_on_finalization: bool = False,
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        reduce_scatter_bucket_size_mb: int = 0,
        pin_layout_in_collective_ops: bool = True,
        coalesce_all_gather_ops: bool = False,
        _shard_size_multiple: int = 128,
        _use_xla_patched_linear: bool = True,
        _debug_msg: str = "xla_fsdp",
        **options: Any,
    ) -> None:
        if asked := [name for name in _DEBUG_OPTIONS.split() if options.pop(name, False)]:
            raise ValueError(f"lazyxla's FSDP has no {asked[0]}. Use `lazyxla.explain()` to see what a step does.")
        group = groups.resolve(options.get("sharding_groups"))
        if sharding_rank not in (None, group.position) or sharding_world_size not in (None, group.size):
            raise ValueError(f"This process is rank {group.position} of {group.size} in its sharding group")
        super().__init__(module, reshard_after_forward, flatten_parameters, **options)
        if sync_on_finalization or mark_step_on_finalization:
            self.register_forward_hook(_sync_after_backward)


def _sync_after_backward(module: nn.Module, inputs: object, outputs: object) -> None:
    for output in tensors_in(outputs):
        if output.requires_grad:
            output.register_hook(lambda _: _torch_private.after_backward(lazyxla.sync))
