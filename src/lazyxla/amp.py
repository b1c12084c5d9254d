"""Optimizers that skip a step with non-finite gradients on the device, so that loss scaling needs no read.

`torch.autocast("xla")` and `torch.amp.GradScaler("xla")` work as they do for CUDA. With these optimizers, or any
that is built with `fused=True`, the scaler does not wait for the device.
"""

from collections.abc import Callable
from typing import Any

import torch

__all__ = ["SGD", "Adam", "AdamW"]


class _SyncFree(torch.optim.Optimizer):
    """Hands `found_inf` to PyTorch's fused step as an attribute, which is how `GradScaler` hands it over."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.setdefault("fused", True) is not True:
            raise ValueError("A sync-free optimizer is always fused")
        super().__init__(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None, found_inf: torch.Tensor | None = None) -> Any:
        """Changes nothing if `found_inf`, a tensor of one element on the device, is 1."""
        if found_inf is None:
            return super().step(closure)
        self.found_inf = found_inf.reshape(()).float()
        try:
            return super().step(closure)
        finally:
            del self.found_inf


class SGD(_SyncFree, torch.optim.SGD):
    """`torch.optim.SGD`, always fused, whose `step` takes `found_inf`."""


class Adam(_SyncFree, torch.optim.Adam):
    """`torch.optim.Adam`, always fused, whose `step` takes `found_inf`."""


class AdamW(_SyncFree, torch.optim.AdamW):
    """`torch.optim.AdamW`, always fused, whose `step` takes `found_inf`."""
