"""Strides over dynamic sizes. Every answer holds for all values, so none needs a read."""

import math
from collections.abc import Sequence
from typing import TypeVar

from lazyxla._frontend.sizes import expr
from lazyxla._frontend.sizes.expr import Dim, Dims
from lazyxla._frontend.sizes.memo import memoised
from lazyxla._ir.window import storage_order

Size = TypeVar("Size", int, Dim)


def numel(shape: Sequence[Dim]) -> Dim:
    return math.prod(shape)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """The strides that lay the dimensions out in `order`, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * (shape[dim] or 1)
    return tuple(strides)


@memoised
def order_of(stride: Dims) -> list[int]:
    """The dimensions from the outermost to the innermost."""
    # Any large value orders strides that are products of one another's factors.
    return storage_order(tuple([int(expr.evaluate(step, lambda symbol: 1 << 20)) for step in stride]))


def _lies_in(order: Sequence[int], shape: Dims, stride: Dims) -> bool:
    expected = dense_strides(shape, order)
    return 0 in shape or all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, stride, expected))


@memoised
def is_contiguous(shape: Dims, stride: Dims) -> bool:
    return _lies_in(range(len(shape)), shape, stride)


@memoised
def is_dense(shape: Dims, stride: Dims) -> bool:
    """Whether the tensor would be contiguous after some `permute`."""
    return _lies_in(order_of(stride), shape, stride)


def is_channels_last(shape: Dims, stride: Dims) -> bool:
    return not is_contiguous(shape, stride) and _lies_in([0, *range(2, len(shape)), 1], shape, stride)


@memoised
def for_view(shape: Dims, stride: Dims, new_shape: Dims) -> Dims | None:
    """The strides of `view(new_shape)`, which has as many elements, or None if the expressions give none."""
    if is_contiguous(shape, stride):
        return dense_strides(new_shape)
    # Runs of dimensions that are contiguous with one another, innermost first, as (elements, stride).
    runs: list[tuple[Dim, Dim]] = []
    for size, step in zip(reversed(shape), reversed(stride)):
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, step))
    result: list[Dim] = []
    taken: Dim = 1
    for size in reversed(new_shape):
        if size != 1 and len(runs) > 1 and taken == runs[0][0]:
            runs, taken = runs[1:], 1
        result.append(taken * runs[0][1])
        taken = taken * size
    return tuple(reversed(result)) if len(runs) == 1 and taken == runs[0][0] else None
