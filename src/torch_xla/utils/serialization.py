"""Saves data with device tensors, and loads it on the CPU. The file is `torch.save`'s."""

import os
from typing import Any

import torch

from torch_xla.core import xla_model


def save(data: object, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False) -> None:
    """`lazyxla.save`, by default only on each host's first rank. Call it on every rank."""
    xla_model.save(data, path, master_only, global_master)


def load(path: str | os.PathLike[str]) -> Any:
    """Loads tensors and plain containers. Allow other classes with `torch.serialization.safe_globals`."""
    if os.path.isdir(f"{path}.tensors"):
        raise ValueError(f"{path} is in PyTorch/XLA's own format. Load it there, and save it again with torch.save.")
    return torch.load(path, map_location="cpu", weights_only=True)
