"""Training across processes, one for each device. Importing lazyxla also registers the c10d backend "xla"."""

from lazyxla._backend import topology as _topology
from lazyxla._distributed import differentiable
from lazyxla._distributed.batch_norm import SyncBatchNorm
from lazyxla._distributed.collectives import (
    all_gather,
    all_reduce,
    all_reduce_,
    all_to_all,
    broadcast_,
    permute,
    reduce_scatter,
)
from lazyxla._distributed.fsdp.checkpoints import consolidate_checkpoints
from lazyxla._distributed.fsdp.wrapper import FullyShardedDataParallel
from lazyxla._distributed.host import all_gather_object, rendezvous
from lazyxla._distributed.launch import spawn
from lazyxla._distributed.loader import DeviceLoader
from lazyxla._distributed.process_group import ProcessGroupXla
from lazyxla._distributed.recompute import checkpoint_module
from lazyxla._distributed.replication import broadcast_parameters, optimizer_step, reduce_gradients
from lazyxla._distributed.zero import ZeroRedundancyOptimizer
from lazyxla._wrapping import size_based_auto_wrap_policy, transformer_auto_wrap_policy

__all__ = [
    "DeviceLoader",
    "FullyShardedDataParallel",
    "ProcessGroupXla",
    "SyncBatchNorm",
    "ZeroRedundancyOptimizer",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "broadcast_",
    "broadcast_parameters",
    "checkpoint_module",
    "consolidate_checkpoints",
    "differentiable",
    "local_rank",
    "optimizer_step",
    "permute",
    "rank",
    "reduce_gradients",
    "reduce_scatter",
    "rendezvous",
    "size_based_auto_wrap_policy",
    "spawn",
    "transformer_auto_wrap_policy",
    "world_size",
]


def rank() -> int:
    """This process's number among all the job's processes, from 0."""
    return _topology.current().rank


def local_rank() -> int:
    """This process's number among those of its host."""
    return _topology.current().local_rank


def world_size() -> int:
    """How many processes there are."""
    return _topology.current().world_size
