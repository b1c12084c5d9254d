"""Keeps the optimizers of `torch.optim` from reading values that they only compute with. Each read splits the step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import ASGD, Optimizer

from lazyxla._frontend import host, storage

#: The entries of a parameter's state that PyTorch makes on the CPU, and reads in every step.
_COUNTS = ("step", "mu_product")


def bring_counts_home(optimizer: Optimizer) -> None:
    """Makes the counts floats on the CPU again, after a checkpoint, an edit or the default device has changed that."""
    if isinstance(optimizer, ASGD) or not type(optimizer).step.__module__.startswith("torch.optim."):
        return
    # This runs in every step, so it first looks without hashing a parameter.
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    if not any(_is_stray(state[name]) for state in states for name in _COUNTS if name in state):
        return
    groups = [group for group in optimizer.param_groups if not (group.get("capturable") or group.get("fused"))]
    states = [state for group in groups for state in map(optimizer.state.get, group["params"]) if state]
    strays = [(state, name) for state in states for name in _COUNTS if _is_stray(state.get(name))]
    with host.reading(state[name] for state, name in strays if storage.is_xla(state[name])):
        for state, name in strays:
            count = state[name].cpu()
            state[name] = count if count.is_floating_point() else count.float()


def _is_stray(count: object) -> bool:
    return isinstance(count, Tensor) and (storage.is_xla(count) or not count.is_floating_point())


def adafactor(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    row_vars: Sequence[Tensor],
    col_vars: Sequence[Tensor],
    variances: Sequence[Tensor],
    counts: Sequence[Tensor],
    options: Mapping[str, Any],
) -> None:
    """Adafactor's step, with the two norms that scale each update left on the device."""
    lr = float(options["lr"])
    for param, grad, row_var, col_var, variance, count in zip(params, grads, row_vars, col_vars, variances, counts):
        step = count.add_(1).item()
        eps1 = torch.finfo(params[0].dtype).eps if options["eps1"] is None else options["eps1"]
        rate = _at_least(options["eps2"], _root_mean_square(param)) * min(lr, step**-0.5)
        if options["weight_decay"] != 0:
            param.mul_(1 - lr * options["weight_decay"])
        weight = step ** options["beta2_decay"]
        if grad.dim() > 1:
            for factor, dim in (row_var, -1), (col_var, -2):
                factor.lerp_(torch.norm(grad, dim=dim, keepdim=True).square_().div_(grad.size(dim)), weight)
            estimate = (row_var @ col_var).div_(row_var.mean(-2, keepdim=True).clamp_(min=eps1))
        else:
            estimate = variance.lerp_(grad * grad, weight)
        update = estimate.clamp(min=eps1 * eps1).rsqrt_().mul_(grad)
        scale = rate / _at_least(1.0, _root_mean_square(update) / options["d"])
        param.addcmul_(update, scale, value=1 if options["maximize"] else -1)


def _at_least(bound: float, x: Tensor) -> Tensor:
    """Python's `max(bound, x)`. Unlike a clamp it drops a NaN, so one bad element does not spread to the others."""
    return torch.where(x > bound, x, bound)


def _root_mean_square(x: Tensor) -> Tensor:
    """In at least float32, since PyTorch goes on with the norm as a Python number."""
    norm: Tensor = x.norm(2)
    return norm.to(torch.promote_types(x.dtype, torch.float32)) / math.sqrt(x.numel())
