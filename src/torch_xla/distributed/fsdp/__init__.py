"""Fully sharded data parallelism."""

from typing import Any

from torch import nn

from lazyxla._distributed import groups
from lazyxla.distributed import FullyShardedDataParallel, checkpoint_module
from lazyxla.distributed import consolidate_checkpoints as consolidate_sharded_model_checkpoints

__all__ = ["XlaFullyShardedDataParallel", "checkpoint_module", "consolidate_sharded_model_checkpoints"]


class XlaFullyShardedDataParallel(FullyShardedDataParallel):
    """`lazyxla.distributed.FullyShardedDataParallel`, plus those options of PyTorch/XLA's that cannot matter here.

    Sharding always runs at once, a gather always waits for the module's input, and each wrapper's collectives
    are always combined by size and work on flat rows. `sharding_rank` and `sharding_world_size` follow from the groups,
    and are only checked.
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
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        reduce_scatter_bucket_size_mb: int = 0,
        pin_layout_in_collective_ops: bool = True,
        coalesce_all_gather_ops: bool = False,
        **options: Any,
    ) -> None:
        group = groups.resolve(options.get("sharding_groups"))
        if sharding_rank not in (None, group.position) or sharding_world_size not in (None, group.size):
            raise ValueError(f"This process is rank {group.position} of {group.size} in its sharding group")
        super().__init__(module, reshard_after_forward, flatten_parameters, **options)
