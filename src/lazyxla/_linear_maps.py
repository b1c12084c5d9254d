"""Gives a gradient to a linear function that autograd cannot see into, such as a collective."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: It must return a new tensor, because autograd forbids writes to a view that a custom function returns.
LinearMap = Callable[[Tensor], Tensor]


def apply_linear(x: Tensor, function: LinearMap, transpose: LinearMap) -> Tensor:
    """`function(x)`, whose gradient goes through `transpose`, to any order."""
    result: Tensor = _Linear.apply(x, function, transpose)  # type: ignore[no-untyped-call]
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: LinearMap, transpose: LinearMap) -> Tensor:
        ctx.maps = (transpose, function)
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return apply_linear(grad, *ctx.maps), None, None
