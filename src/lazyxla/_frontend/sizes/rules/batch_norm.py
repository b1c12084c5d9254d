"""Batch norm, whose statistics are over the real elements."""

from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend.sizes import strides
from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.rule_table import tensor_rule
from lazyxla._frontend.sizes.rules.reductions import widened
from lazyxla._frontend.sizes.shape_checks import require_fixed
from lazyxla._frontend.sizes.sym_node import dims, to_torch


class _Channels:
    """The arithmetic of an input's channel dimension."""

    def __init__(self, x: Tensor, *parameters: Tensor | None) -> None:
        shape = dims(x.shape)
        require_fixed(shape[1:2])
        given = [parameter for parameter in parameters if parameter is not None]
        allowed = (x.dtype, torch.float32) if x.dtype.itemsize < 4 else (x.dtype,)
        if x.dim() < 2 or any(dims(each.shape) != shape[1:2] or each.dtype not in allowed for each in given):
            raise NoRule
        self.others = [0, *range(2, x.dim())]
        self.count = to_torch(strides.numel([shape[dim] for dim in self.others]))
        self.dtype = given[0].dtype if given else x.dtype
        self._shape = [to_torch(shape[1])] + [1] * (x.dim() - 2)

    def along(self, values: Tensor) -> Tensor:
        return widened(values).view(self._shape)


@tensor_rule("native_batch_norm")
def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    running_mean, running_var, training, momentum, eps = others
    channels, wide = _Channels(x, weight, bias, running_mean, running_var), widened(x)
    if not training:
        mean, variance = widened(running_mean), widened(running_var)
    else:
        # An empty batch leaves the running statistics as they were.
        count, freedom = torch.sym_max(channels.count, 1), torch.sym_max(channels.count - 1, 1)
        momentum = momentum * torch.sym_min(channels.count, 1)
        mean = wide.sum(channels.others) / count
        squares = (wide - channels.along(mean)).square().sum(channels.others)
        variance = squares / count
        for running, value in ((running_mean, mean), (running_var, squares / freedom)):
            if running is not None:
                running.copy_(widened(running) * (1 - momentum) + value * momentum)
    inverse = (variance + eps).rsqrt()
    result = (wide - channels.along(mean)) * channels.along(inverse if weight is None else inverse * weight)
    result = result if bias is None else result + channels.along(bias)
    saved = (mean, inverse) if training else (mean.new_empty(0), mean.new_empty(0))
    return result.to(x.dtype), saved[0].to(channels.dtype), saved[1].to(channels.dtype)


@tensor_rule("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, running_mean: Tensor, running_var: Tensor, *saved: Any
) -> tuple[Tensor | None, ...]:
    mean, inverse, training, eps, wanted = saved
    channels, grad = _Channels(x, weight), widened(grad)
    if not training:
        mean, inverse = running_mean, (widened(running_var) + eps).rsqrt()
    normal = (widened(x) - channels.along(mean)) * channels.along(inverse)
    grad_bias, grad_weight = grad.sum(channels.others), (grad * normal).sum(channels.others)
    if training:
        grad = grad - channels.along(grad_bias / channels.count) - normal * channels.along(grad_weight / channels.count)
    grad = grad * channels.along(inverse if weight is None else inverse * weight)
    results = (grad.to(x.dtype), grad_weight.to(channels.dtype), grad_bias.to(channels.dtype))
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted))
