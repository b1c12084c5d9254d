"""Gives an op of one's own a lowering, so that it stays in the graph instead of running on the CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import lazyxla


@torch.library.custom_op("example::soft_cap", mutates_args=(), device_types="cpu")
def soft_cap(x: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(x / limit)


def keep_for_backward(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.limit = inputs[1]
    ctx.save_for_backward(output)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad * (1 - (ctx.saved_tensors[0] / ctx.limit) ** 2), None


soft_cap.register_autograd(backward, setup_context=keep_for_backward)


@lazyxla.register_lowering("example::soft_cap")
def lower_soft_cap(x: jax.Array, limit: jax.Array) -> jax.Array:
    return limit * jnp.tanh(x / limit)


if __name__ == "__main__":
    x = torch.linspace(-9, 9, 5, device="xla", requires_grad=True)
    soft_cap(x, 3.0).sum().backward()
    print(x.grad, "fallbacks:", lazyxla.metrics.fallbacks())
