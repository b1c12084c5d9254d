"""Starts one process for each device."""

from collections.abc import Callable
from typing import Any

import torch

from lazyxla import distributed


def spawn(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    return distributed.spawn(fn, args, nprocs, join, daemon, start_method)


class MpModelWrapper:
    """Holds a model that was built once, before a fork, until each process moves it to its device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: Any) -> torch.nn.Module:
        return self._model.to(device)
