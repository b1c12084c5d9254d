"""What PyTorch's kernels can see in a tensor's strides when they choose a result's, apart from the tensor's sizes."""

from collections.abc import Sequence
from typing import NamedTuple

from lazyxla._frontend.layout import Layout

#: The first entry of a pattern says what kind of strides it describes.
#: With `PACKED`, the pattern and the sizes together give the strides. With `LOOSE` they do not.
PACKED, LOOSE = "packed", "loose"


class Packing(NamedTuple):
    """Dense strides as a function of sizes. Those of a transposed matrix have `order` (0, 1) and `depths` (0, 1)."""

    #: The dimensions that are longer than 1, from the innermost out.
    order: tuple[int, ...]
    #: For each dimension, how many of those lie inside it. Its stride is the product of their sizes.
    depths: tuple[int, ...]

    def strides(self, shape: Sequence[int]) -> list[int]:
        products = _products(shape, self.order)
        return [products[depth] for depth in self.depths]


def _products(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    products = [1]
    for dim in order:
        products.append(products[-1] * shape[dim])
    return products


def packing_of(layout: Layout) -> Packing | None:
    """None if the tensor has gaps or overlaps, or a dimension of size 1 with the stride of a larger tensor."""
    shape, stride = layout.shape, layout.stride
    order = sorted([dim for dim, size in enumerate(shape) if size > 1], key=stride.__getitem__)
    products = _products(shape, order)
    if [stride[dim] for dim in order] != products[:-1] or not set(stride).issubset(products):
        return None
    return Packing(tuple(order), tuple(map(products.index, stride)))


def pattern_of(layout: Layout) -> tuple[object, ...]:
    """Equal for two layouts that differ only in how large their sizes and gaps are, if the same sizes are 0 and 1."""
    if layout.is_contiguous:
        pattern: tuple[object, ...] = PACKED, layout.dtype, len(layout.shape)
    elif layout.is_dense and (packing := packing_of(layout)):
        pattern = PACKED, layout.dtype, packing
    else:
        pattern = LOOSE, layout.dtype, _comparisons(layout.shape, layout.stride)
    layout.pattern = pattern
    return pattern


def _comparisons(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[object, ...]:
    """From the innermost dimension out, how each stride compares with 0, with the last, and with the span inside it."""
    found: list[object] = []
    last, span = 0, 1
    for dim in sorted(range(len(stride)), key=stride.__getitem__):
        step = stride[dim]
        if step and shape[dim] > 1 and step < span:
            # Where windows overlap, kernels break ties between strides by which size is the larger.
            return shape, stride
        found += dim, step == 0, step == last, step < span, step == span
        last = step
        if step and shape[dim] > 1:
            span = step * shape[dim]
    return tuple(found)
