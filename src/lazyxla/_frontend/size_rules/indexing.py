"""Rules for ops that select from a tensor, or write into a part of one."""

import math

from lazyxla._frontend.size_rules.arithmetic import Ints, Shape, Size, larger, product, replaced, require, same, smaller
from lazyxla._frontend.size_rules.table import renames, size_rule
from lazyxla._frontend.sizes.expr import choose

#: `multinomial` refuses more categories than float32 can count.
_MAX_CATEGORIES = 1 << 24


@size_rule("gather scatter.value scatter.value_reduce")
def gather(x: Shape, dim: int, index: Shape) -> None:
    for axis, (size, taken) in enumerate(zip(x, index)):
        if axis != dim % len(x):
            require(taken <= size, "Size does not match: expected the index to be no larger than self")


@size_rule("scatter.src scatter.reduce scatter_add scatter_reduce.two")
def scatter(x: Shape, dim: int, index: Shape, source: Shape) -> None:
    gather(x, dim, index)
    for size, taken in zip(source, index):
        require(taken <= size, "Size does not match: expected the index to be no larger than src")


@size_rule("put")
def put(x: Shape, index: Shape, source: Shape) -> None:
    same(product(index), product(source))


@size_rule("topk", sizes=("k",))
def topk(x: Shape, k: Size, dim: int) -> None:
    require(k <= x[dim], "selected index k out of range")


@size_rule("kthvalue", numbers=("k",))
def kthvalue(x: Shape, k: Size, dim: int) -> None:
    require(k <= x[dim], "selected number k out of range")


@size_rule("multinomial", sizes=("num_samples",))
def multinomial(weights: Shape, count: Size, replacement: bool) -> None:
    require(weights[-1] <= _MAX_CATEGORIES)
    if not replacement:
        require(count <= weights[-1])


@size_rule("nonzero_static", sizes=("size",))
def nonzero_static(x: Shape, size: Size) -> Shape:
    return size, len(x)


@size_rule("lazyxla::repeat_interleave", sizes=("output_size",))
def repeat_interleave(repeats: Shape, output_size: Size) -> Shape:
    return (output_size,)


def _isin_compares_all_pairs(elements: Ints | float, tests: Ints) -> bool:
    """Otherwise the CPU sorts. Only its sorting kernel takes any strides."""
    count = math.prod(elements) if isinstance(elements, tuple) else 1
    return math.prod(tests) < int(10 * count**0.145)


renames("isin.Tensor_Tensor isin.Scalar_Tensor", regime=_isin_compares_all_pairs)


def _position(bound: Size, size: Size) -> Size:
    """Where a slice's bound falls. Siblings agree on its sign."""
    return choose(bound < 0, larger(bound + size, 0), smaller(bound, size))


@size_rule("slice_scatter", numbers=("start", "end"))
def slice_scatter(x: Shape, source: Shape, dim: int, start: Size | None, end: Size | None, step: int) -> None:
    first = 0 if start is None else _position(start, x[dim])
    last = x[dim] if end is None else _position(end, x[dim])
    same(source, replaced(x, dim, (larger(last - first, 0) + step - 1) // step))


@size_rule("slice_backward", sizes=("input_sizes",), numbers=("start", "end"))
def slice_backward(grad: Shape, x: Shape, dim: int, start: Size, end: Size, step: int) -> None:
    slice_scatter(x, grad, dim, start, end, step)


@size_rule("select_scatter", numbers=("index",))
def select_scatter(x: Shape, source: Shape, dim: int, index: Size) -> None:
    require(-x[dim] <= index)
    require(index < x[dim])


@size_rule("select_backward", sizes=("input_sizes",), numbers=("index",))
def select_backward(grad: Shape, x: Shape, dim: int, index: Size) -> None:
    select_scatter(x, grad, dim, index)


@size_rule("diagonal_scatter")
def diagonal_scatter(x: Shape, source: Shape, offset: int, dim1: int, dim2: int) -> None:
    same(source[-1], larger(smaller(x[dim1] + min(offset, 0), x[dim2] - max(offset, 0)), 0))


@size_rule("diagonal_backward", sizes=("input_sizes",))
def diagonal_backward(grad: Shape, x: Shape, offset: int, dim1: int, dim2: int) -> None:
    diagonal_scatter(x, grad, offset, dim1, dim2)


@size_rule("unfold_backward", sizes=("input_sizes",))
def unfold_backward(grad: Shape, x: Shape, dim: int, size: int, step: int) -> None:
    require(size <= x[dim])
    same(grad, (*replaced(x, dim, (x[dim] - size) // step + 1), size))


@size_rule("embedding_dense_backward", sizes=("num_weights",))
def embedding_backward(grad: Shape, indices: Shape) -> None:
    same(grad[:-1], indices)


@size_rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(weight: Shape, indices: Shape, offsets: Shape, *, include_last_offset: bool) -> Shape:
    require(len(indices) == 1)
    return offsets[0] - include_last_offset, weight[1]


@size_rule("histc")
def histc(x: Shape, bins: int) -> Shape:
    return (bins,)


@size_rule("lazyxla::segment_reduce")
def segment_reduce(data: Shape, *, lengths: Shape | None, offsets: Shape | None) -> Shape:
    *outer, count = offsets or lengths or ()
    same(tuple(outer), data[: len(outer)])  # The CPU's kernel takes this on trust.
    if offsets is not None:
        require(count > 0)
    return (count - (offsets is not None),)
