"""Mixed precision."""

from typing import Any

import torch

from lazyxla._frontend import device_index
from torch_xla.amp import syncfree

__all__ = ["GradScaler", "autocast", "syncfree"]


class autocast(torch.autocast):
    """`torch.autocast("xla")`, which takes a device in place of its type."""

    def __init__(
        self,
        device: device_index.DeviceLike,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        device_index.check(device)
        super().__init__("xla", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler("xla")`. With an optimizer from `syncfree`, it does not wait for the device."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("xla", *args, **kwargs)
