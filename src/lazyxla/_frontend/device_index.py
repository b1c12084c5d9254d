"""Which `torch.device` values name this process's device."""

from typing import Any

import torch

from lazyxla._backend import topology


def check(device: Any) -> None:
    """Refuses a device, a name or an index that is not this process's xla device, which its local rank names too."""
    if device is None:
        return
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "xla":
            raise ValueError(f"Expected an xla device, but got {device}")
        device = device.index
    if device not in (None, 0) and device != topology.current().local_rank:
        raise RuntimeError(f"There is no device xla:{device}. This process has one xla device, xla:0.")
