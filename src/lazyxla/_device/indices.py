"""Which `torch.device` values name this process's device."""

from typing import Any

import torch

#: A process has one device. Under a launcher its local rank names that device too.
aliases = {None, 0}


def check(device: Any) -> None:
    """Refuses a device, a name or an index that is not this process's xla device."""
    if device is None:
        return
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "xla":
            raise ValueError(f"Expected an xla device, but got {device}")
        device = device.index
    if device not in aliases:
        raise RuntimeError(f"There is no device xla:{device}. This process has one xla device, xla:0.")
