"""SPMD: one program across all devices."""

from lazyxla._spmd.dtensor import distribute_module as xla_distribute_module
from lazyxla._spmd.dtensor import distribute_tensor as xla_distribute_tensor
from lazyxla._spmd.tensors import hint_sharding as annotate_custom_sharding
from lazyxla.spmd import (
    HybridMesh,
    Mesh,
    ShardingSpec,
    ShardingType,
    clear_sharding,
    get_1d_mesh,
    get_global_mesh,
    mark_sharding,
    mark_sharding_with_gradients,
    set_global_mesh,
)
from lazyxla.spmd import Shard as XLAShard
from lazyxla.spmd import ShardedTensor as XLAShardedTensor
from torch_xla import _left_out
from torch_xla.distributed.spmd import debugging

__all__ = [
    "HybridMesh",
    "Mesh",
    "ShardingSpec",
    "ShardingType",
    "XLAShard",
    "XLAShardedTensor",
    "annotate_custom_sharding",
    "clear_sharding",
    "debugging",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "wrap_if_sharded",
    "xla_distribute_module",
    "xla_distribute_tensor",
]

__getattr__ = _left_out.attributes_of(__name__)


def wrap_if_sharded(x: object) -> object:
    """Needs to do nothing: a sharded tensor already is an `XLAShardedTensor`."""
    return x
