"""Tells a tensor that has a slot of its own from one that only wraps or stands in for such a tensor."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lazyxla._frontend.storage import PLAIN_TYPES
from lazyxla._torch_private.transforms import is_batched_by_autograd


def is_plain(x: Tensor) -> bool:
    """False under tracing, `torch.func` and forward-mode differentiation, which know only PyTorch's own ops."""
    is_bare = type(x) in PLAIN_TYPES and torch.func.debug_unwrap(x) is x and not is_batched_by_autograd(x)
    return is_bare and forward_ad.unpack_dual(x).tangent is None


def gradients_through(
    unfused: Callable[[list[Any]], Sequence[Tensor]],
    operands: Sequence[Any],
    is_wanted: Sequence[bool],
    grads: Sequence[Tensor],
) -> list[Tensor | None]:
    """A fused op's gradients by way of PyTorch's own ops, so that they can be differentiated or transformed in turn."""

    def of_wanted(*varied: Tensor) -> tuple[Tensor, ...]:
        rest = iter(varied)
        return tuple(unfused([next(rest) if wanted else x for x, wanted in zip(operands, is_wanted)]))

    varied = list(itertools.compress(operands, is_wanted))
    if any(torch.func.debug_unwrap(grad) is not grad for grad in grads):  # Autograd itself cannot run under `jvp`.
        found = iter(torch.func.vjp(of_wanted, *varied)[1](tuple(grads)))
    else:
        with torch.enable_grad():
            varied = [x.view_as(x) for x in varied]
            pairs = [(output, grad) for output, grad in zip(of_wanted(*varied), grads) if output.requires_grad]
        outputs, seeds = zip(*pairs)
        found = iter(torch.autograd.grad(outputs, varied, seeds, create_graph=torch.is_grad_enabled()))
    return [next(found) if wanted else None for wanted in is_wanted]
