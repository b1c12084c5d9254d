"""`unfold` and `fold`, whose columns are the real windows alone, without the gaps that padded rows would leave."""

import math

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import on_axis, reduce_at
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops import unfolding
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import merged, split
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, Padded, Size, bound, bounds, fitted, line, real, with_length


def _window_counts(call: PaddedCall, image: Padded) -> list[Dim]:
    """How many windows fit along each of the two axes of an image."""

    def along(size: Dim, *window: int) -> Dim:
        most = unfolding.window_count(bound(size), *window)
        return Size(unfolding.window_count(size.value, *window), most) if isinstance(size, Size) else most

    return list(
        map(along, image.shape[-2:], *(call[name] for name in ("kernel_size", "dilation", "padding", "stride")))
    )


def _rows_for(call: PaddedCall, image: Padded) -> int:
    return image.array.shape[-3] * math.prod(call["kernel_size"])


@padding_rule("im2col")
def im2col(call: PaddedCall) -> Array:
    image = call["self"].masked(0, [-2, -1])
    counts = _window_counts(call, image)
    by_window = call.with_shapes([*image.array.shape[:-3], _rows_for(call, image), *bounds(counts)]).run(self=image)
    return fitted(merged(by_window, counts), call.out.array.shape)


@padding_rule("col2im", varying=("output_size",))
def col2im(call: PaddedCall) -> Array:
    counts = _window_counts(call, call.out)
    by_window = split(with_length(call["self"].array, -2, _rows_for(call, call.out)), counts)
    return call.run(self=Padded(by_window, (*by_window.shape[:-2], *counts)).masked(0))


@padding_rule("unfold_backward", varying=("input_sizes", "size", "step"))
def unfold_backward(call: PaddedCall) -> Array:
    axis = call["dim"] % call.out.ndim
    grad = jnp.moveaxis(call["grad_in"].masked(0, [axis, -1]).array, -1, axis + 1)
    places = cast(line(grad.shape[axis], 0, 2), jnp.int64) * real(call["step"]) + line(grad.shape[axis + 1], 1, 2)
    return reduce_at(jnp.zeros(call.out.array.shape, grad.dtype), on_axis(axis, places), grad, "sum")
