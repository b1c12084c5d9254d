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
    disable_manual_sharding,
    enable_manual_sharding,
    get_1d_mesh,
    get_global_mesh,
    mark_sharding,
    mark_sharding_with_gradients,
    set_global_mesh,
)
from lazyxla.spmd import Shard as XLAShard
from lazyxla.spmd import ShardedTensor as XLAShardedTensor
from torch_xla import _left_out
from torch_xla.distributed.fsdp import apply_xla_patch_to_nn_linear
from torch_xla.distributed.spmd import debugging
from torch_xla.distributed.spmd._autograd import (
    MarkShardingFunction,
    XLAPatchedLinear,
    apply_backward_optimization_barrier,
    shard_as,
    xla_patched_nn_linear_forward,
)

__all__ = [
    "HybridMesh",
    "MarkShardingFunction",
    "Mesh",
    "ShardingSpec",
    "ShardingType",
    "XLAPatchedLinear",
    "XLAShard",
    "XLAShardedTensor",
    "annotate_custom_sharding",
    "apply_backward_optimization_barrier",
    "apply_xla_patch_to_nn_linear",
    "clear_sharding",
    "debugging",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "shard_as",
    "unwrap_sharded_tensor",
    "wrap_as_sharded_tensor",
    "wrap_if_sharded",
    "xla_distribute_module",
    "xla_distribute_tensor",
    "xla_patched_nn_linear_forward",
]

__getattr__ = _left_out.attributes_of(__name__)


def wrap_if_sharded(x: object) -> object:
    """Needs to do nothing: a sharded tensor already is an `XLAShardedTensor`."""
    return x


unwrap_sharded_tensor = wrap_as_sharded_tensor = wrap_if_sharded
