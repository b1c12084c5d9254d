"""Activation functions and their gradients."""

import math

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import is_complex, widen
from lazyxla._lowering.elementwise import pointwise, rounded_to
from lazyxla._lowering.registry import lowering

# Piecewise linear. A comparison with NaN is False, so each is written the way round that gives the CPU's result.
# `jnp.maximum` is avoided, for the reason that `nan_safe_max` gives.


@pointwise("relu")
def relu(x: Array) -> Array:
    return jnp.where(x < 0, 0, x)


@pointwise("threshold")
def threshold(x: Array, limit: Array, value: Array) -> Array:
    return jnp.where(x <= limit, value, x)


@pointwise("threshold_backward")
def threshold_backward(grad: Array, x: Array, limit: Array) -> Array:
    return jnp.where(x <= limit, 0, grad)


@pointwise("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, x * slope)


@pointwise("leaky_relu_backward", checked=("negative_slope",))
def leaky_relu_backward(grad: Array, x: Array, slope: Array, x_is_result: bool) -> Array:
    # The result has the sign of the input, since PyTorch refuses `x_is_result` with a negative slope.
    return jnp.where(x > 0, grad, grad * slope)


@pointwise("_prelu_kernel_backward")
def prelu_backward(grad: Array, x: Array, slope: Array) -> tuple[Array, Array]:
    return jnp.where(x > 0, grad, grad * slope), jnp.where(x > 0, 0, grad * x)


@pointwise("hardtanh_backward")
def hardtanh_backward(grad: Array, x: Array, low: Array, high: Array) -> Array:
    return jnp.where((x <= low) | (x >= high), 0, grad)


@pointwise("hardshrink", convert=rounded_to)
def hardshrink(x: Array, width: Array) -> Array:
    return jnp.where(jnp.abs(x) <= width, 0, x)


@pointwise("softshrink", checked=("lambd",))
def softshrink(x: Array, width: Array) -> Array:
    return jnp.where(x > width, x - width, jnp.where(x < -width, x + width, x * 0))


@pointwise("hardshrink_backward", "softshrink_backward", convert=rounded_to)
def shrink_backward(grad: Array, x: Array, width: Array) -> Array:
    return jnp.where(jnp.abs(x) <= width, 0, grad)


@pointwise("hardsigmoid")
def hardsigmoid(x: Array) -> Array:
    return jnp.where(x < -3, 0, jnp.where(x > 3, 6, x + 3)) / 6


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Array, x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 3, grad / 6, 0)


@pointwise("hardswish")
def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


@pointwise("hardswish_backward")
def hardswish_backward(grad: Array, x: Array) -> Array:
    return jnp.where(x <= -3, 0, jnp.where(x >= 3, grad, grad * (x / 3 + 0.5)))


# Smooth


@pointwise("sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


@pointwise("sigmoid_backward")
def sigmoid_backward(grad: Array, result: Array) -> Array:
    return grad * jnp.conj(1 - result) * jnp.conj(result)


@pointwise("tanh_backward")
def tanh_backward(grad: Array, result: Array) -> Array:
    return grad * jnp.conj(1 - result * result)


@pointwise("silu")
def silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))


@pointwise("silu_backward")
def silu_backward(grad: Array, x: Array) -> Array:
    if is_complex(x.dtype):
        gate = sigmoid(x)
    else:
        # Unlike the forward pass's exponential, or XLA would share that one, and keep it in memory between the passes.
        decay = jnp.exp(-jnp.abs(x))
        gate = jnp.where(x < 0, decay, 1) / (1 + decay)
    return grad * jnp.conj(gate * (1 + x * (1 - gate)))


@pointwise("mish")
def mish(x: Array) -> Array:
    return x * jnp.tanh(jnp.log1p(jnp.exp(x)))


@pointwise("mish_backward")
def mish_backward(grad: Array, x: Array) -> Array:
    gate = jnp.tanh(jnp.log1p(jnp.exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@pointwise("softplus")
def softplus(x: Array, beta: Array, limit: Array) -> Array:
    return jnp.where(x * beta > limit, x, jnp.log1p(jnp.exp(x * beta)) / beta)


@pointwise("softplus_backward")
def softplus_backward(grad: Array, x: Array, beta: Array, limit: Array) -> Array:
    return jnp.where(x * beta > limit, grad, grad * sigmoid(x * beta))


@pointwise("log_sigmoid_forward")
def log_sigmoid(x: Array) -> tuple[Array, Array]:
    decay = jnp.exp(-jnp.abs(x))
    return jnp.minimum(x, 0) - jnp.log1p(decay), decay


@pointwise("log_sigmoid_backward")
def log_sigmoid_backward(grad: Array, x: Array, decay: Array) -> Array:
    return grad * jnp.where(x < 0, 1, decay) / (1 + decay)


@pointwise("elu")
def elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return jnp.where(x < 0, jnp.expm1(x * input_scale) * (alpha * scale), x * scale)


@pointwise("celu", checked=("alpha",))
def celu(x: Array, alpha: Array) -> Array:
    return elu(x, alpha, jnp.ones_like(alpha), 1 / alpha)


@pointwise("elu_backward", checked=("alpha",))
def elu_backward(grad: Array, alpha: Array, scale: Array, input_scale: Array, x_is_result: bool, x: Array) -> Array:
    below = x + alpha * scale if x_is_result else alpha * scale * jnp.exp(x * input_scale)
    return grad * jnp.where(x > 0, scale, input_scale * below)


GELU_SLOPE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def gelu_gate(x: Array, approximate: str) -> Array:
    """Twice the normal distribution function, less one."""
    if approximate == "tanh":
        return jnp.tanh(x * (GELU_SLOPE + GELU_SLOPE * GELU_CUBIC * (x * x)))
    return lax.erf(x * math.sqrt(0.5))


@pointwise("gelu")
def gelu(x: Array, approximate: str) -> Array:
    return 0.5 * x * (1 + gelu_gate(x, approximate))


@pointwise("gelu_backward")
def gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    # Mirrored, or XLA would share the gate with the forward pass, and keep it in memory between the passes.
    gate = -gelu_gate(-x, approximate)
    if approximate == "tanh":
        gate_slope = (1 - gate * gate) * (GELU_SLOPE + 3 * GELU_SLOPE * GELU_CUBIC * (x * x))
    else:
        gate_slope = GELU_SLOPE * jnp.exp(-0.5 * (x * x))
    return grad * (0.5 * (1 + gate + x * gate_slope))


# Gated: one half of a dimension scales the other


@pointwise("glu")
def glu(x: Array, dim: int) -> Array:
    value, gate = jnp.split(x, 2, dim)
    return value * sigmoid(gate)


@lowering("glu_backward")
def glu_backward(ctx: Context, grad: Array, x: Array, dim: int) -> Array:
    value, gate = jnp.split(widen(x), 2, dim)
    grad, opened = widen(grad), rounded_to(sigmoid(gate), x.dtype)
    return jnp.concatenate([grad * opened, sigmoid_backward(grad * value, opened)], dim)


@pointwise("glu_jvp")
def glu_jvp(result: Array, x: Array, tangent: Array, dim: int) -> Array:
    opened = sigmoid(jnp.split(x, 2, dim)[1])
    value_tangent, gate_tangent = jnp.split(tangent, 2, dim)
    return value_tangent * opened + result * gate_tangent * (1 - opened)
