"""What PyTorch's `DistributedDataParallel` and `FullyShardedDataParallel` need in order to run on the device."""

from collections.abc import Callable
from types import ModuleType

import torch

from lazyxla._frontend import device_index, storage
from lazyxla._install.change import Wrap
from lazyxla._torch_private import distributed as private


def _own_device(device: torch.device) -> torch.device:
    """`xla:0` for `xla:<local rank>`, since that is what the rank's tensors report."""
    if device.type != "xla":
        return device
    device_index.check(device)
    return storage.DEVICE


def move_inputs(original: Callable[..., object], inputs: object, device: torch.device, on_side_stream: bool) -> object:
    return original(inputs, _own_device(device), on_side_stream and device.type != "xla")


def name_own_device_to_fsdp(_: ModuleType) -> None:
    Wrap(_device_of_fsdp, private.DEVICE_OF_FSDP)()


def _device_of_fsdp(original: Callable[..., torch.device | None], *args: object) -> torch.device | None:
    device = original(*args)
    return device and _own_device(device)
