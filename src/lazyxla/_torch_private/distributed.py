"""The private names of `torch.distributed` that lazyxla uses."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = torch._C._distributed_c10d

#: The modules that define `distribute_tensor`, and DTensor's random state.
DTENSOR_API, DTENSOR_RANDOM = "torch.distributed.tensor._api", "torch.distributed.tensor._random"
#: The context in which DTensor runs a random op on a shard.
RANDOM_REGION = f"{DTENSOR_RANDOM}.OffsetBasedRNGTracker._distribute_region"
#: The module that sets up `FullyShardedDataParallel`, and its function that reads `device_id`.
FSDP_SETUP = "torch.distributed.fsdp._init_utils"
DEVICE_OF_FSDP = f"{FSDP_SETUP}._get_device_from_device_id"
MOVE_INPUTS = "torch.distributed.utils._recursive_to"


def gloo(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> dist.ProcessGroup:
    """A gloo backend that listens on this address, where PyTorch's own would take that of the host's name."""
    options = _c10d.ProcessGroupGloo._Options()
    options._devices, options._timeout = [_c10d.ProcessGroupGloo.create_device(hostname=address)], timeout
    backend: dist.ProcessGroup = _c10d.ProcessGroupGloo(store, rank, size, options)
    return backend


def device_of_tracker(tracker: Any) -> torch.device:
    device: torch.device = tracker._device
    return device


def is_split(placement: object) -> bool:
    """Whether ranks hold different elements. From some release on, FSDP's strided placement is no `Shard`."""
    return type(placement).__name__ in ("Shard", "_StridedShard")
