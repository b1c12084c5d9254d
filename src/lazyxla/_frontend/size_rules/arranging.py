"""Rules for ranges, and for ops that join, repeat or rearrange tensors."""

from collections.abc import Hashable

import torch

from lazyxla._frontend.size_rules.arithmetic import Ints, Shape, Size, divided, replaced, require
from lazyxla._frontend.size_rules.table import renames, size_rule

#: PyTorch counts the elements of a range in float64, which is exact up to here.
_EXACT = 1 << 52


def _whole(number: float) -> Size:
    require(isinstance(number, int | float) and -_EXACT < number < _EXACT and number == int(number))
    return int(number)


@size_rule("arange.start_step", numbers=("start", "end"))
def arange_with_step(start: float, end: float, step: float) -> Shape:
    length = -((_whole(start) - _whole(end)) // _whole(step))
    require(length > 0)
    return (length,)


@size_rule("arange.start", numbers=("start", "end"))
def arange_from(start: float, end: float) -> Shape:
    return arange_with_step(start, end, 1)


@size_rule("arange", numbers=("end",))
def arange(end: float) -> Shape:
    return arange_with_step(0, end, 1)


@size_rule("randint.low randint.low_generator", sizes=("size",), numbers=("low", "high"))
def randint_from(low: Size, high: Size, *, dtype: torch.dtype | None) -> None:
    require(low < high)
    require(dtype in (None, torch.int64))  # Each other dtype has limits of its own.


@size_rule("randint randint.generator", sizes=("size",), numbers=("high",))
def randint(high: int, *, dtype: torch.dtype | None) -> None:
    randint_from(0, high, dtype=dtype)


@size_rule("randperm randperm.generator", sizes=("n",))
def randperm(n: Size, *, dtype: torch.dtype | None) -> None:
    randint_from(0, n, dtype=dtype)


@size_rule("cat")
def cat(tensors: tuple[Shape, ...], dim: int) -> Shape:
    joined = [shape for shape in tensors if shape != (0,)]  # PyTorch skips these, whatever the others' rank.
    return replaced(joined[0], dim, sum([shape[dim] for shape in joined]))


@size_rule("stack _stack")
def stack(tensors: tuple[Shape, ...], dim: int) -> Shape:
    shape = tensors[0]
    dim %= len(shape) + 1
    return (*shape[:dim], len(tensors), *shape[dim:])


@size_rule("repeat", numbers=("repeats",))
def repeat(x: Shape, repeats: Ints) -> Shape:
    return tuple([size * count for size, count in zip((1,) * (len(repeats) - len(x)) + x, repeats)])


def _pieces_of_roll(x: Ints, shifts: Ints, dims: Ints) -> Hashable:
    """The CPU joins two slices, and one that is empty or has a size of 1 can change the memory format."""
    return tuple((min(shift % x[dim], 2), min(-shift % x[dim], 2)) for shift, dim in zip(shifts, dims))


renames("roll", numbers=("shifts",), regime=_pieces_of_roll)


@size_rule("diag_embed")
def diag_embed(x: Shape, offset: int, dim1: int, dim2: int) -> Shape:
    sizes = list(x[:-1])
    for dim in sorted((dim1 % (len(x) + 1), dim2 % (len(x) + 1))):
        sizes.insert(dim, x[-1] + abs(offset))
    return tuple(sizes)


@size_rule("pixel_shuffle")
def pixel_shuffle(x: Shape, factor: int) -> Shape:
    return (*x[:-3], divided(x[-3], factor * factor), x[-2] * factor, x[-1] * factor)


@size_rule("pixel_unshuffle")
def pixel_unshuffle(x: Shape, factor: int) -> Shape:
    return (*x[:-3], x[-3] * factor * factor, divided(x[-2], factor), divided(x[-1], factor))


@size_rule("channel_shuffle")
def channel_shuffle(x: Shape, groups: int) -> None:
    divided(x[1], groups)
