"""Fully sharded data parallelism."""

from typing import Any

from torch import nn

from lazyxla.distributed import FullyShardedDataParallel, checkpoint_module
from lazyxla.distributed import consolidate_checkpoints as consolidate_sharded_model_checkpoints

__all__ = ["XlaFullyShardedDataParallel", "checkpoint_module", "consolidate_sharded_model_checkpoints"]


class XlaFullyShardedDataParallel(FullyShardedDataParallel):
    """Also takes those options of PyTorch/XLA's that cannot matter here.

    Sharding always runs at once, a gather always waits for the module's input, and each wrapper's collectives
    are always combined and work on flat rows.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        optimization_barrier_in_forward: bool = True,
        optimization_barrier_in_backward: bool = True,
        *,
        pin_layout_in_collective_ops: bool = True,
        coalesce_all_gather_ops: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(module, reshard_after_forward, flatten_parameters, **options)
