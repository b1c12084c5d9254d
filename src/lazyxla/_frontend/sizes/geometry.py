"""The counterpart of `Layout` for a tensor with dynamic sizes."""

import torch

from lazyxla._frontend.layout import Layout, layout
from lazyxla._frontend.sizes import strides
from lazyxla._frontend.sizes.expr import Dims, bound
from lazyxla._frontend.sizes.memo import memoised


class Geometry:
    """A layout with dynamic sizes or strides. Get one from `geometry`, so that equal ones are identical in a step.

    For the shape `(3, n)` with `n <= 8` the strides are `(n, 1)`, and the buffer's layout, `padded`, is `(3, 8)`.
    """

    __slots__ = ("dtype", "order", "padded", "shape", "stride")

    def __init__(self, shape: Dims, stride: Dims, dtype: torch.dtype) -> None:
        self.shape, self.stride, self.dtype = shape, stride, dtype
        self.order: list[int] = strides.order_of(stride) if 0 not in stride else list(range(len(shape)))
        bounds = tuple(map(bound, shape))
        self.padded = layout(bounds, strides.dense_strides(bounds, self.order), dtype)


geometry = memoised(Geometry)


def geometry_of(base: Layout | Geometry) -> Geometry:
    return base if isinstance(base, Geometry) else geometry(base.shape, base.stride, base.dtype)
