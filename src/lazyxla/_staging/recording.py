"""Records a traced function as one node, and its gradient as another."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine import calls
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._ir.op import Op

Tensors = list[Tensor]
Forward = Callable[[Tensors], Tensors]
#: Takes the saved tensors and the gradients of the inexact outputs. Gives an entry for each input.
Backward = Callable[[Tensors, Tensors], Sequence[Tensor | None]]


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether a tensor of this dtype can have a gradient."""
    return dtype.is_floating_point or dtype.is_complex


def nodes_of(tensors: Iterable[Tensor]) -> list[Node]:
    return [storage.read(tensor)[1] for tensor in tensors]


def record_tensors(name: str, args: Iterable[object], result_types: Sequence[Op]) -> Tensors:
    """`record_call`, with a new tensor for each result."""
    return list(map(storage.from_node, calls.record_call(name, args, result_types)))


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, backward: Backward, residuals: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = forward(list(inputs))
        outputs = results[: len(results) - residuals]
        ctx.run, ctx.inexact = backward, [is_inexact(output.dtype) for output in outputs]
        ctx.save_for_backward(*inputs, *results[len(outputs) :])
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inexact_grads = [grad for grad, inexact in zip(grads, ctx.inexact) if inexact]
        return None, None, None, *ctx.run(list(ctx.saved_tensors), inexact_grads)


def with_gradient(forward: Forward, backward: Backward, inputs: Tensors, residuals: int = 0) -> Tensors:
    """`forward(inputs)` as one op of autograd. The inputs are saved, and the last `residuals` results only saved."""
    # Inside another trace, this op is where a tensor from outside that trace gets its stand-in.
    stand_ins = _torch_private.through_function_modes(inputs)
    apply: Callable[..., tuple[Tensor, ...]] = _WithGradient.apply
    with _torch_private.without_function_modes():
        return list(apply(forward, backward, residuals, *stand_ins))
