"""PyTorch/XLA's module paths, on lazyxla: re-exports and signature adapters."""

from collections.abc import Callable
from typing import Any

import torch

import lazyxla
from lazyxla import device, step
from lazyxla import set_compile_options as set_custom_compile_options
from lazyxla._frontend import device_index as _indices
from torch_xla import _XLAC, experimental, runtime

#: The release of PyTorch/XLA whose API this offers. Libraries choose their calls by it.
__version__ = f"2.9.0+lazyxla.{lazyxla.__version__}"

__all__ = [
    "_XLAC",
    "compile",
    "device",
    "device_count",
    "devices",
    "experimental",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "set_custom_compile_options",
    "step",
    "sync",
]


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Runs everything that is pending. `reset_scope` cannot matter, because nodes carry no name scopes."""
    lazyxla.sync(wait)


def compile(
    f: Callable[..., object] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: dict[str, str | int | float | bool] | None = None,
) -> Any:
    """Makes a function's every call, or a block, one step."""
    return lazyxla.compile(
        f, full_graph=full_graph, name=name, max_different_graphs=max_different_graphs, options=custom_compile_options
    )


def launch(
    fn: Callable[..., object],
    args: tuple[object, ...] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Calls `fn(rank, *args)` in one process for each device. Under `torchrun`, calls it in this process."""
    lazyxla.distributed.spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


def devices() -> list[torch.device]:
    """This process's devices, which are always just `xla:0`."""
    return [device()]


def device_count() -> int:
    """Always 1. `runtime.global_runtime_device_count` counts the devices of all processes."""
    return len(devices())


def real_devices() -> list[str]:
    """This process's device by its platform and rank, such as `["CPU:1"]`."""
    return [f"{runtime.device_type()}:{runtime.global_ordinal()}"]


def manual_seed(seed: int, device: _indices.DeviceLike = None) -> None:
    """Seeds the device's random ops. `torch.manual_seed` does this too."""
    _indices.check(device)
    lazyxla.manual_seed(seed)
