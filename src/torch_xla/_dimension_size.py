"""A size that serves both as an integer and as the 0-d tensor that PyTorch/XLA gives."""

from collections.abc import Callable
from typing import Any

import torch


def _keeping_the_class(operation: Callable[[int, Any], object]) -> Callable[[int, Any], Any]:
    def method(self: int, other: object) -> object:
        result = operation(self, other)
        return DimensionSize(result) if type(result) is int else result

    return method


class DimensionSize(int):
    """An `int` that also has the methods of an int32 tensor on the device. So has what is computed from it.

    It has no `__torch_function__`, with which PyTorch would take the `n` of `torch.zeros(n, 3)` for a whole shape.
    """

    __add__ = __radd__ = _keeping_the_class(int.__add__)
    __mul__ = __rmul__ = _keeping_the_class(int.__mul__)
    __sub__, __rsub__ = _keeping_the_class(int.__sub__), _keeping_the_class(int.__rsub__)
    __floordiv__, __mod__ = _keeping_the_class(int.__floordiv__), _keeping_the_class(int.__mod__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(torch.full((), int(self), dtype=torch.int32, device="xla"), name)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)
