"""Dynamic sizes that come from the host: `lazyxla.bounded`, which uploads a batch and pads it to a bound."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla._containers import Data, map_tensors, tensors_in
from lazyxla._frontend import scalars
from lazyxla._frontend.sizes.expr import Dim, Symbol
from lazyxla._frontend.sizes.interception import interception
from lazyxla._frontend.sizes.sym_node import dims, to_torch


def bounded(tensors: Data, dim: int | Sequence[int], bound: int | Sequence[int]) -> Data:
    """Uploads tensors whose size along `dim` changes from call to call, so that one program serves every size.

    Args:
        tensors: a tensor, or a tuple, list or dict of tensors that share the size. The result has the same form.
        dim: a dimension, or several. With several tensors, one that lacks a dimension just does not share its size.
        bound: the largest size, for each dimension. Buffers are padded to it, so it sets the cost of every step.
    """
    wanted, bounds = _integers(dim, "dim"), _integers(bound, "bound")
    if len(wanted) != len(bounds):
        raise ValueError(f"bounded needs one bound for each dimension, but got dim={dim} and bound={bound}")
    if min(bounds, default=0) < 1:
        raise ValueError(f"A bound must be at least 1, but got {bound}")
    found = tensors_in(tensors)
    if not found:
        raise TypeError(f"bounded needs a tensor or a container of tensors, but got {type(tensors).__name__}")
    interception.start()
    sizes = {axis: _shared_size(found, axis, limit) for axis, limit in zip(wanted, bounds)}
    for x in found:
        axes = [axis % x.dim() for axis in wanted if _has(x, axis)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"dim={dim} names one dimension twice for a tensor of shape {list(x.shape)}")
    return map_tensors(tensors, functools.partial(_upload, sizes))


def _integers(value: int | Sequence[int], name: str) -> list[int]:
    try:
        return [operator.index(item) for item in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, but got {value!r}") from None


def _has(x: Tensor, dim: int) -> bool:
    return -x.dim() <= dim < x.dim()


def _shared_size(tensors: list[Tensor], dim: int, bound: int) -> Symbol:
    found = {int(x.shape[dim]) for x in tensors if _has(x, dim)}
    if not found:
        raise IndexError(f"Dimension {dim} is out of range for shape {list(tensors[0].shape)}")
    if len(found) > 1:
        raise ValueError(
            f"Tensors that are bounded together must agree along dimension {dim}, but have {sorted(found)}"
        )
    size = found.pop()
    if size > bound:
        raise ValueError(f"A tensor of size {size} along dimension {dim} is longer than its bound, {bound}")
    return Symbol(bound, scalars.number(size), "lazyxla.bounded", size)


def _upload(sizes: dict[int, Symbol], x: Tensor) -> Tensor:
    shape: list[Dim] = list(dims(x.shape))
    for dim, size in sizes.items():
        if _has(x, dim):
            shape[dim] = size
    # Copying, unlike a plain upload, passes gradients back to `x`.
    return torch.empty(list(map(to_torch, shape)), dtype=x.dtype, device="xla").copy_(x)
