"""Which `torch.device` values name this process's device."""

import torch

from lazyxla._backend import topology

DeviceLike = torch.device | str | int | None


def check(device: DeviceLike) -> None:
    """Refuses a device, a name or an index that is not this process's xla device, which its local rank names too."""
    if device is None:
        return
    if not isinstance(device, int):
        named = device if isinstance(device, torch.device) else torch.device(device)
        if named.type != "xla":
            raise ValueError(f"Expected an xla device, but got {named}")
        device = named.index
    if device not in (None, 0) and device != topology.current().local_rank:
        raise RuntimeError(f"There is no device xla:{device}. This process has one xla device, xla:0.")
