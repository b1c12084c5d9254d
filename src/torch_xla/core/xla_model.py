"""PyTorch/XLA's `xm`."""

import contextlib
import os
from collections.abc import Sequence
from typing import IO, Any

import torch

import lazyxla
import torch_xla
from lazyxla._device import indices
from lazyxla._diagnostics.rate import RateTracker as RateTracker
from torch_xla import runtime

mark_step = torch_xla.sync
add_step_closure = lazyxla.after_step


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    if devkind is not None and devkind.upper() != runtime.device_type():
        raise RuntimeError(f"There is no {devkind} device: PJRT_DEVICE is {runtime.device_type()}")
    return lazyxla.device(n)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(device) for device in torch_xla.devices()][:max_devices]


def xla_device_hw(device: Any) -> str:
    indices.check(device)
    return runtime.device_type()


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xla"


def wait_device_ops(devices: Sequence[Any] = ()) -> None:
    for device in devices:
        indices.check(device)
    lazyxla.wait()


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
) -> Any:
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        lazyxla.sync()
    return loss


def save(
    data: Any, file_or_path: str | os.PathLike[str] | IO[bytes], master_only: bool = True, global_master: bool = False
) -> None:
    lazyxla.save(data, file_or_path)


def get_rng_state(device: Any = None) -> int:
    indices.check(device)
    return lazyxla.get_rng_state()


def set_rng_state(seed: int, device: Any = None) -> None:
    indices.check(device)
    lazyxla.set_rng_state(seed)


def fork_rng(device: Any = None, enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    indices.check(device)
    return lazyxla.fork_rng() if enabled else contextlib.nullcontext()


def send_cpu_data_to_device(datas: Any, device: Any, input_sharding: None = None) -> Any:
    if input_sharding is not None:
        raise ValueError("input_sharding needs SPMD, which lazyxla does not have")
    indices.check(device)
    return lazyxla.to_device([datas] if isinstance(datas, torch.Tensor) else datas)


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    return lazyxla.to_cpu(data) if convert else data
