"""Ops that join, pad, repeat and reorder. Those that move elements along a dynamic dimension compact it."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyxla._containers import map_tensors
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.sizes.expr import Dim, Expr, bound, has_dynamic
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import buffer_rule, tensor_rule
from lazyxla._frontend.sizes.shape_checks import unify_shapes, with_size, wrap_dim
from lazyxla._frontend.sizes.sym_node import dims, to_torch


@buffer_rule("cat")
def cat(call: PaddedCall) -> Result:
    # As on the CPU, a 1-d tensor with no elements joins anything.
    parts = [x for x in call["tensors"] if x.shape != (0,)]
    if not parts or parts[0].rank == 0:
        raise NoRule
    dim = wrap_dim(call["dim"], parts[0].rank)
    common = functools.reduce(unify_shapes, (with_size(x.shape, dim, 1) for x in parts))
    lengths = [x.shape[dim] for x in parts]
    fitted = [x if x.shape == (0,) else x.resized(with_size(common, dim, x.shape[dim])) for x in call["tensors"]]
    joined, total = call.run(tensors=fitted), sum(lengths)
    if has_dynamic(lengths[:-1]):
        places = positions = torch.arange(joined.shape[dim], device=joined.device)
        end: Dim = 0
        for length in lengths[:-1]:
            end += length
            if isinstance(length, Expr):
                places = places + (positions >= to_torch(end)) * to_torch(bound(length) - length)
        joined = joined.index_select(dim, places.clamp(max=joined.shape[dim] - 1))
    return padded.from_buffer(joined, with_size(common, dim, total))


@tensor_rule("stack")
def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


def _rearranged(x: Padded, dim: int, places: Callable[[Tensor, int], Tensor]) -> Padded:
    """Takes the elements at `places(positions, size)` along one dimension."""
    data, size = x.to_buffer(), x.shape[dim]
    positions = torch.arange(bound(size), device=data.device)
    return padded.from_buffer(
        data.index_select(dim, places(positions, to_torch(size)).clamp(0, bound(size) - 1)), x.shape
    )


@buffer_rule("flip")
def flip(call: PaddedCall) -> Result:
    x = call["self"]
    axes = [wrap_dim(dim, x.rank) for dim in call["dims"]]
    if len(set(axes)) < len(axes):
        raise NoRule
    x = padded.from_buffer(call.run(dims=[dim for dim in axes if isinstance(x.shape[dim], int)]), x.shape)
    for dim in axes:
        if isinstance(x.shape[dim], Expr):
            x = _rearranged(x, dim, lambda positions, size: -positions + (size - 1))
    return x


@tensor_rule("roll")
def roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    if not axes:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    if len(shifts) != len(axes):
        raise NoRule
    value = padded.read(x)
    for shift, dim in zip(shifts, axes):
        value = _rearranged(value, wrap_dim(dim, x.dim()), functools.partial(_rolled, shift))
    return padded.to_tensor(value, "roll")


def _rolled(shift: int, positions: Tensor, size: int) -> Tensor:
    return (positions - shift).remainder(torch.sym_max(size, 1))


@tensor_rule("repeat")
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    if len(repeats) < x.dim():
        raise NoRule
    shape = [1] * (len(repeats) - x.dim()) + list(x.shape)
    spread = x.reshape([n for size in shape for n in (1, size)]).expand(
        [n for pair in zip(repeats, shape) for n in pair]
    )
    return spread.clone(memory_format=torch.contiguous_format).view([a * b for a, b in zip(repeats, shape)])


@tensor_rule("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[int], value: float) -> Tensor:
    if len(pad) % 2 or len(pad) > 2 * x.dim():
        raise NoRule
    x = x.clone()
    for dim, before, after in zip(range(x.dim() - 1, -1, -1), pad[::2], pad[1::2]):
        if before < 0 or after < 0:
            start = max(-before, 0)
            x = x.narrow(dim, start, x.shape[dim] - start - max(-after, 0)).clone()
        edges = [[*x.shape[:dim], torch.sym_max(width, 0), *x.shape[dim + 1 :]] for width in (before, after)]
        if dims([before, after]) != (0, 0):
            x = torch.cat([x.new_full(edges[0], value), x, x.new_full(edges[1], value)], dim)
    return x


def _register_scatter_of(name: str, view: Callable[..., Tensor]) -> None:
    """`<view>_scatter` writes through the view of a copy, and `<view>_backward` through that of zeros."""

    def scatter(x: Tensor, source: Tensor, *args: object, copy: bool = True) -> Tensor:
        x = x.clone() if copy else x
        window = view(x, *args)
        unify_shapes(dims(window.shape), dims(source.shape))
        window.copy_(source)
        return x

    tensor_rule(f"{name}_scatter")(scatter)
    tensor_rule(f"{name}_backward")(lambda grad, size, *args: scatter(grad.new_zeros(size), grad, *args, copy=False))


_register_scatter_of("select", torch.ops.aten.select.int)
_register_scatter_of("slice", torch.ops.aten.slice.Tensor)
_register_scatter_of("diagonal", torch.ops.aten.diagonal.default)


@tensor_rule("unfold_backward")
def unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    dim = wrap_dim(dim, len(shape))
    starts = torch.arange(grad.shape[dim], device=grad.device) * step
    places = starts.unsqueeze(1) + torch.arange(size, device=grad.device)
    return grad.new_zeros(shape).index_add(dim, places.view(-1), grad.movedim(-1, dim + 1).flatten(dim, dim + 1))


@tensor_rule("diag_embed")
def diag_embed(x: Tensor, offset: int, dim1: int, dim2: int) -> object:
    shape = list(x.shape[:-1])
    for dim in sorted(wrap_dim(dim, x.dim() + 1) for dim in (dim1, dim2)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return torch.ops.aten.diagonal_backward.default(x, shape, offset, dim1, dim2)


def _register_copy_of(view: str) -> None:
    def copy(*args: object, **kwargs: object) -> object:
        views = getattr(torch.ops.aten, view)(*args, **kwargs)
        return map_tensors(views, lambda x: x.clone(memory_format=torch.contiguous_format))

    tensor_rule(f"{view}_copy")(copy)


for _view in ("alias", "diagonal", "expand", "narrow", "permute", "squeeze", "t", "transpose", "unfold", "unsqueeze"):
    _register_copy_of(_view)


@tensor_rule("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())
