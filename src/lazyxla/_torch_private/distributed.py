"""The private names of `torch.distributed` that lazyxla uses."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = torch._C._distributed_c10d

#: The modules that define `distribute_tensor`, and DTensor's random state.
DTENSOR_API, DTENSOR_RANDOM = "torch.distributed.tensor._api", "torch.distributed.tensor._random"
REDUCE_DTENSOR = f"{DTENSOR_API}.DTensor._reduce_ex_internal"
#: The context in which DTensor runs a random op on a shard.
RANDOM_REGION = f"{DTENSOR_RANDOM}.OffsetBasedRNGTracker._distribute_region"
#: The module that sets up `FullyShardedDataParallel`, and its function that reads `device_id`.
FSDP_SETUP = "torch.distributed.fsdp._init_utils"
DEVICE_OF_FSDP = f"{FSDP_SETUP}._get_device_from_device_id"
#: For each kind of FSDP, a module, and its function that gathers the parameters for a forward pass.
FSDP1, FSDP2 = (
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
)
BEFORE_FORWARD_OF_FSDP1, BEFORE_FORWARD_OF_FSDP2 = f"{FSDP1}._pre_forward", f"{FSDP2}.FSDPParamGroup.pre_forward"
MOVE_INPUTS = "torch.distributed.utils._recursive_to"


def gloo(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> dist.ProcessGroup:
    """A gloo backend that listens on this address, where PyTorch's own would take that of the host's name."""
    options = _c10d.ProcessGroupGloo._Options()
    options._devices, options._timeout = [_c10d.ProcessGroupGloo.create_device(hostname=address)], timeout
    backend: dist.ProcessGroup = _c10d.ProcessGroupGloo(store, rank, size, options)
    return backend


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def wrapper_recipe(x: torch.Tensor) -> tuple[object, ...]:
    """How to pickle a subclass whose data lies in its attributes, as PyTorch does on other devices."""
    arguments = type(x), x.dtype, tuple(x.shape), x.stride(), x.storage_offset(), x.layout, x.device, x.requires_grad
    return torch._utils._rebuild_wrapper_subclass, arguments


def take_over_random_op(ours: Callable[..., object], device: torch.device) -> None:
    """Makes `ours` this device's form of the op through which newer releases run a DTensor's random op."""
    from torch._prims import rng_prims

    if op := getattr(rng_prims, "run_dtensor_rng_op", None):
        key = torch._C.DispatchKey.BackendSelect
        theirs = op.py_kernels.pop(key)

        def kernel(*args: Any, **kwargs: object) -> object:
            is_ours = any(isinstance(arg, torch.Tensor) and arg.device == device for arg in args)
            return (ours if is_ours else theirs)(*args, **kwargs)

        op.py_impl(key)(kernel)


def device_of_tracker(tracker: Any) -> torch.device:
    device: torch.device = tracker._device
    return device


def is_split(placement: object) -> bool:
    """Whether ranks hold different elements. From some release on, FSDP's strided placement is no `Shard`."""
    return type(placement).__name__ in ("Shard", "_StridedShard")
