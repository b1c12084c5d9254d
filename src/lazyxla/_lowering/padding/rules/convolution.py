"""Convolutions. Zeros past the real size of an image are what the op itself would pad it with."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from lazyxla._lowering.axes import per_axis
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, bound, fitted, require_fixed


def _convolved_shape(call: PaddedCall, real_shape: Sequence[Dim]) -> list[int]:
    """The shape that the convolution of the input's whole buffer has."""
    taps = call["weight"].array.shape[2:]
    options = (per_axis(call[name], len(taps)) for name in ("stride", "padding", "dilation", "output_padding"))
    space = []
    for size, width, stride, padding, dilation, extra in zip(call["input"].array.shape[2:], taps, *options):
        reach = dilation * (width - 1) + 1 - 2 * padding
        space.append((size - 1) * stride + reach + extra if call["transposed"] else (size - reach) // stride + 1)
    return [*map(bound, real_shape[:2]), *space]


def _require_fixed_kernel(call: PaddedCall) -> None:
    """A padded tap would spread a NaN among the real elements, and padded channels would move the groups."""
    weight = call["weight"].shape
    require_fixed(*weight[2:], *((*weight, call["input"].shape[1]) if call["groups"] > 1 else ()))


@padding_rule("convolution", "_convolution")
def convolution(call: PaddedCall) -> Array:
    _require_fixed_kernel(call)
    call = call.masked(0, "input", along=range(1, call["input"].ndim)).masked(0, "weight")
    return fitted(call.with_shapes(_convolved_shape(call, call.out.shape)).run(), call.out.array.shape)


@padding_rule("convolution_backward", varying=("bias_sizes",))
def convolution_backward(call: PaddedCall) -> Any:
    _require_fixed_kernel(call)
    grad = call["grad_output"]
    call = call.with_args(grad_output=grad.fitted(_convolved_shape(call, grad.shape)))
    return call.masked(0).run()
