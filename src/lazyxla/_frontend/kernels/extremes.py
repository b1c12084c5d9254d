"""`max()` and `min()` of a whole tensor, whose gradient in PyTorch reads the result to ask whether it is NaN."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla._frontend.kernel_table import declare
from lazyxla._frontend.op_rules import AUTOGRAD_KEY


def _extreme(reduce: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return reduce(x)
    # `amax` shares its gradient among ties as `max` does, except among NaNs. Their mean does that.
    nan = x.isnan()
    nans = nan.sum()
    return torch.where(nans > 0, x.where(nan, 0).sum() / nans.clamp(min=1), reduce(x.masked_fill(nan, 0)))


declare("max", functools.partial(_extreme, torch.amax), AUTOGRAD_KEY, needs_fixed_sizes=True)
declare("min", functools.partial(_extreme, torch.amin), AUTOGRAD_KEY, needs_fixed_sizes=True)
