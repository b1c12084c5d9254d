"""Convolutions of one to three dimensions, plain and transposed, with their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import widen
from lazyxla._lowering.registry import lowering

Ints = Sequence[int]


@dataclass(frozen=True)
class Convolution:
    """The three bilinear maps between an input, a kernel and an output."""

    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int

    def output(self, x: Array, kernel: Array) -> Array:
        padding = [(p, p) for p in self.padding]
        return lax.conv_general_dilated(
            x, kernel, self.stride, padding, rhs_dilation=self.dilation, feature_group_count=self.groups
        )

    def input(self, y: Array, kernel: Array, shape: Ints) -> Array:
        import jax

        return jax.linear_transpose(lambda x: self.output(x, kernel), jnp.zeros(shape, y.dtype))(y)[0]

    def kernel(self, x: Array, y: Array, shape: Ints) -> Array:
        import jax

        return jax.linear_transpose(lambda k: self.output(x, k), jnp.zeros(shape, y.dtype))(y)[0]


def _convolution(rank: int, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> Convolution:
    stride, padding, dilation = (tuple(v) * (rank // len(v)) for v in (stride, padding, dilation))
    return Convolution(stride, padding, dilation, groups)


@lowering("convolution", "_convolution")
def convolution(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *cudnn_flags: bool,
) -> Array:
    conv = _convolution(weight.ndim - 2, stride, padding, dilation, groups)
    x, weight = widen(x), widen(weight)
    y = conv.input(x, weight, ctx.out.shape) if transposed else conv.output(x, weight)
    return y if bias is None else y + widen(bias).reshape(-1, *[1] * (y.ndim - 2))


@lowering("convolution_backward")
def convolution_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    conv = _convolution(weight.ndim - 2, stride, padding, dilation, groups)
    grad, x, weight = widen(grad), widen(x), widen(weight)
    if transposed:
        grads = conv.output(grad, weight), conv.kernel(grad, x, weight.shape)
    else:
        grads = conv.input(grad, weight, x.shape), conv.kernel(x, grad, weight.shape)
    results = (*grads, grad.sum((0, *range(2, grad.ndim))))
    return tuple(None if out is None else result for out, result in zip(ctx.outs, results))
