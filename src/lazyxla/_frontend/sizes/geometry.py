"""The counterpart of `Layout` for a tensor with dynamic sizes."""

import torch

from lazyxla._frontend.layout import Layout, layout
from lazyxla._frontend.sizes import expr, strides
from lazyxla._frontend.sizes.expr import bound
from lazyxla._frontend.sizes.strides import Dims


class Geometry:
    """A layout with dynamic sizes or strides. `padded` is the dense layout of a buffer for it."""

    __slots__ = ("dtype", "order", "padded", "shape", "stride")

    def __init__(self, shape: Dims, stride: Dims, dtype: torch.dtype) -> None:
        self.shape, self.stride, self.dtype = shape, stride, dtype
        self.order: list[int] = strides.order_of(stride) if 0 not in stride else list(range(len(shape)))
        bounds = tuple(map(bound, shape))
        self.padded = layout(bounds, strides.dense_strides(bounds, self.order), dtype)  # type: ignore[arg-type]


geometry = expr.memoised(Geometry)


def geometry_of(base: Layout | Geometry) -> Geometry:
    return base if isinstance(base, Geometry) else geometry(base.shape, base.stride, base.dtype)
