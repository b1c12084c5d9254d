"""A size that serves both as an integer and as the 0-d tensor that PyTorch/XLA gives."""

from collections.abc import Callable
from typing import Any

import torch

from lazyxla import _torch_private


class DimensionSize(int):
    """An `int` that also has the methods of an int32 tensor on the device, and that torch's functions take as one."""

    def _as_tensor(self) -> torch.Tensor:
        return torch.full((), int(self), dtype=torch.int32, device="xla")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(self._as_tensor(), name)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        def call_with(convert: Callable[[DimensionSize], object]) -> object:
            own_args, own_kwargs = _torch_private.tree_map_only(cls, convert, (args, kwargs or {}))
            return function(*own_args, **own_kwargs)

        try:
            return call_with(int)
        except TypeError:
            return call_with(cls._as_tensor)
