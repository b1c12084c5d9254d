"""Collectives with gradients, which are those of the sum of all ranks' losses."""

from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla._distributed import collectives
from lazyxla._distributed.groups import Groups
from lazyxla._linear_maps import apply_linear


def all_gather(x: Tensor, dim: int = 0, groups: Groups = None) -> Tensor:
    """The ranks' tensors joined along `dim`."""
    return apply_linear(
        torch.atleast_1d(x),
        lambda value: collectives.all_gather(value, dim, groups).clone(),
        lambda grad: collectives.reduce_scatter(grad, "sum", 1.0, dim, groups).clone(),
    )


def all_reduce(x: Tensor, kind: str = "sum", scale: float = 1.0, groups: Groups = None) -> Tensor:
    """The reduction of `x` over the ranks, times `scale`."""

    def reduce(value: Tensor) -> Tensor:
        return collectives.all_reduce(value, kind, scale, groups)

    if kind == "sum":
        return apply_linear(x, reduce, reduce)
    reductions: dict[str, Callable[[Tensor, int], Tensor]] = {"mul": torch.prod, "min": torch.amin, "max": torch.amax}
    if kind not in reductions or not (x.is_floating_point() or x.is_complex()):
        return reduce(x)
    return reductions[kind](all_gather(x.unsqueeze(0), 0, groups), 0) * scale
