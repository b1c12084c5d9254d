"""One program across all devices: mark how tensors are divided, and XLA's partitioner does the rest.

Checkpoints are in `lazyxla.checkpoint`.
"""

from lazyxla._backend.platform import is_spmd as is_enabled
from lazyxla._backend.platform import use_spmd as enable
from lazyxla._distributed.manual_sharding import disable_manual_sharding, enable_manual_sharding
from lazyxla._spmd.fsdp import FullyShardedDataParallel
from lazyxla._spmd.inputs import ShardingSpec
from lazyxla._spmd.mesh import HybridMesh, Mesh, device_count, get_1d_mesh, get_global_mesh, set_global_mesh
from lazyxla._spmd.picture import visualize_sharding, visualize_tensor_sharding
from lazyxla._spmd.shards import Shard, local_shards
from lazyxla._spmd.tensors import (
    ShardedTensor,
    ShardingType,
    clear_sharding,
    mark_sharding,
    mark_sharding_with_gradients,
    sharding_text,
)

__all__ = [
    "FullyShardedDataParallel",
    "HybridMesh",
    "Mesh",
    "Shard",
    "ShardedTensor",
    "ShardingSpec",
    "ShardingType",
    "clear_sharding",
    "device_count",
    "disable_manual_sharding",
    "enable",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "is_enabled",
    "local_shards",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "sharding_text",
    "visualize_sharding",
    "visualize_tensor_sharding",
]
