"""DLPack, on the device's own buffers. Treat them as read-only: the graph takes their values to be fixed."""

from typing import Any

import jax
import torch

import lazyxla


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """A capsule with the tensor's value. Runs what the tensor needs."""
    return lazyxla.to_jax(xla_tensor).__dlpack__()


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """Takes a capsule, or an object with `__dlpack__`. Only a JAX array, which cannot change, is not copied."""
    if isinstance(ext_tensor, jax.Array):
        return lazyxla.from_jax(ext_tensor)
    return torch.from_dlpack(ext_tensor).to("xla")
