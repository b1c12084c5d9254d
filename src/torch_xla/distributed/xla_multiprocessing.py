"""Starts one process for each device."""

from collections.abc import Callable

import torch

from lazyxla import distributed
from lazyxla._distributed.launch import Job


def spawn(
    fn: Callable[..., object],
    args: tuple[object, ...] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Job | None:
    """Calls `fn(rank, *args)` in one process for each device, or in `nprocs`. See `lazyxla.distributed.spawn`."""
    return distributed.spawn(fn, args, nprocs, join, daemon, start_method)


class MpModelWrapper:
    """Holds a model that was built once, before a fork, until each process moves it to its device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        """Moves the model to the device, and returns the model."""
        return self._model.to(device)
