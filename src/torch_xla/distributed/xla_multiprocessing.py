"""Starts one process for each device."""

import multiprocessing
from collections.abc import Callable
from typing import TypeVar

import torch

from lazyxla import distributed
from lazyxla._distributed.launch import Job

_Result = TypeVar("_Result")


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


class MpSerialExecutor:
    """Lets one process at a time run a function, such as a download. Make it before the processes are forked."""

    def __init__(self) -> None:
        self._lock = multiprocessing.get_context("spawn").Lock()

    def run(self, fn: Callable[[], _Result]) -> _Result:
        """`fn()`, once no other process is inside this call."""
        with self._lock:
            return fn()
