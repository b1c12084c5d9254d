"""Ops whose decomposition or gradient reads a dynamic size in C++, rewritten above autograd in ops that do not."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend.sizes import expr, in_graph, strides
from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.rule_table import rewrite_rule
from lazyxla._frontend.sizes.shape_checks import broadcast, with_size, wrap_dim
from lazyxla._frontend.sizes.sym_node import Integer, dims, is_ours, to_torch
from lazyxla._lowering.algorithms import interpolation

aten = torch.ops.aten


@rewrite_rule("squeeze")
def squeeze(x: Tensor) -> Tensor:
    return x.squeeze([dim for dim, size in enumerate(dims(x.shape)) if size == 1])


@rewrite_rule("broadcast_tensors")
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = broadcast(*(dims(x.shape) for x in tensors))
    return [x if dims(x.shape) == shape else x.expand(list(map(to_torch, shape))) for x in tensors]


@rewrite_rule("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return x[mask]


@rewrite_rule("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if mask.dtype != torch.bool or source.dtype != x.dtype:
        raise NoRule
    x, mask = torch.broadcast_tensors(x, mask)
    taken = mask.reshape(-1).cumsum(0).view(mask.shape)
    # Positions outside the mask take an element put in front. One past the source's end fails the index check.
    source = torch.cat([source.new_zeros(1), source.reshape(-1)])
    return torch.where(mask, source.gather(0, torch.where(mask, taken, 0).reshape(-1)).view(mask.shape), x)


@rewrite_rule("masked_scatter_")
def masked_scatter_(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return x.copy_(masked_scatter(x, mask, source))


@rewrite_rule("batch_norm")
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, var: Tensor | None, *options: object
) -> object:
    training, momentum, eps, _ = options
    if not training and (mean is None or var is None):
        raise NoRule
    return aten.native_batch_norm.default(x, weight, bias, mean, var, training, momentum, eps)[0]


def verify_batch_size(original: Callable[..., None], size: Sequence[Integer]) -> None:
    """`F.batch_norm` refuses one value for each channel, and would read the size to find out."""
    if not expr.has_dynamic(dims(list(filter(is_ours, size)))):
        return original(size)
    values = strides.numel(dims([size[0], *size[2:]]))
    message = "Expected more than 1 value per channel when training, got input with {value}"
    return in_graph.require(expr.compare("ne", values, 1), ValueError, message, values)


@rewrite_rule("take_along_dim")
def take_along_dim(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        x, index, dim = x.reshape(-1), index.reshape(-1), 0
    if x.dim() != index.dim() or x.dim() == 0:
        raise NoRule
    dim = wrap_dim(dim, x.dim())
    common = broadcast(*(with_size(dims(t.shape), dim, 1) for t in (x, index)))
    x, index = (t.expand(list(map(to_torch, with_size(common, dim, -1)))) for t in (x, index))
    return x.gather(dim, torch.where(index < 0, index + x.shape[dim], index))


@rewrite_rule("one_hot")
def one_hot(index: Tensor, classes: int = -1) -> Tensor:
    if classes < 1 or index.dtype != torch.int64:
        raise NoRule
    return index.new_zeros([*index.shape, classes]).scatter(-1, index.unsqueeze(-1), 1)


@rewrite_rule("outer")
def outer(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() != 1 or b.dim() != 1:
        raise NoRule
    return a.unsqueeze(1) * b


@rewrite_rule("cosine_similarity")
def cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = torch.result_type(a, b)
    if not dtype.is_floating_point or eps < 0:
        raise NoRule

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        # As on the CPU, the floor changes the value but not the gradient.
        floored: Tensor = norm + (norm.clamp(min=eps) - norm).detach()
        return x / floored

    a, b = torch.broadcast_tensors(a.to(dtype), b.to(dtype))
    return (unit(a) * unit(b)).sum(dim)


@rewrite_rule("isclose")
def isclose(a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    if a.dtype != b.dtype or not a.is_floating_point() or min(rtol, atol) < 0:
        raise NoRule
    error = (a - b).abs()
    close = (a == b) | (error.isfinite() & (error <= atol + (rtol * b).abs()))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


@rewrite_rule("dist")
def dist(a: Tensor, b: Tensor, p: float = 2) -> object:
    return torch.linalg.vector_norm(a - b, p)


@rewrite_rule("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    if index.dtype != torch.int64:
        raise NoRule
    return x.reshape(-1)[index.reshape(-1)].view(index.shape)


@rewrite_rule("sgn")
def sgn(x: Tensor) -> Tensor:
    if x.is_complex():
        raise NoRule
    return x.sign()


@rewrite_rule("rot90")
def rot90(x: Tensor, k: int = 1, plane: Sequence[int] = (0, 1)) -> Tensor:
    if len(plane) != 2 or wrap_dim(plane[0], x.dim()) == wrap_dim(plane[1], x.dim()):
        raise NoRule
    if k % 2:
        return x.flip(plane[1] if k % 4 == 1 else plane[0]).transpose(*plane)
    return x.flip(*plane) if k % 4 else x.clone(memory_format=torch.contiguous_format)


@rewrite_rule("kron")
def kron(a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.dim(), b.dim())
    a, b = (x[(None,) * (rank - x.dim())] for x in (a, b))
    shape = [first * second for first, second in zip(a.shape, b.shape)]
    for dim in range(rank):
        a, b = a.unsqueeze(2 * dim + 1), b.unsqueeze(2 * dim)
    return (a * b).contiguous().view(shape)


@rewrite_rule("linalg_matrix_norm", "linalg_matrix_norm.str_ord")
def matrix_norm(
    x: Tensor,
    order: float | str = "fro",
    plane: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> object:
    plane = [wrap_dim(dim, x.dim()) for dim in plane]
    if len(plane) != 2 or plane[0] == plane[1]:
        raise NoRule
    if order == "fro":
        return torch.linalg.vector_norm(x, 2, plane, keepdim, dtype=dtype)
    # A matrix that may be empty has no largest row or column.
    if isinstance(order, str) or not all(isinstance(x.shape[dim], int) and x.shape[dim] for dim in plane):
        raise NoRule
    if abs(order) not in (1, math.inf):
        raise NoRule
    sums = torch.linalg.vector_norm(x, 1, plane[0] if abs(order) == 1 else plane[1], True, dtype=dtype)
    return sums.amax(plane, keepdim) if order > 0 else sums.amin(plane, keepdim)


def _interpolate(name: str, x: Tensor, size: Sequence[Integer] | None, *options: Any) -> object:
    """The `vec` overload of an op, which works out the result's size and calls the default overload."""
    *flags, scales = options
    space = x.shape[2:]
    if (size is None) == (scales is None) or len(size or scales or ()) != len(space):
        raise NoRule
    size = size or list(map(_scaled, space, scales))
    return getattr(aten, name).default(x, size, *flags, *(scales or ()))


def _scaled(size: Integer, scale: float) -> Integer:
    if isinstance(size, int):
        return int(size * scale)
    if scale != int(scale):  # The CPU has special cases for a size that such a scale happens to keep or double.
        raise NoRule
    return size * int(scale)


for _name in filter(_torch_private.is_op, (f"aten::{mode}.vec" for mode in interpolation.MODES)):
    rewrite_rule(_name)(functools.partial(_interpolate, _name.removeprefix("aten::").removesuffix(".vec")))
