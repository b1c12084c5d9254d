"""The ops behind `F.pad`, whose borders must follow the real elements and not the buffer."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import taken
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import (
    Dim,
    Shape,
    line,
    real,
)


def _widths(call: PaddedCall) -> list[tuple[int, Dim, Dim]]:
    """Each axis that gets a border, and the widths before and after it."""
    widths = call["pad" if "pad" in call else "padding"]
    return [(-1 - index, *pair) for index, pair in enumerate(zip(widths[::2], widths[1::2]))]


@padding_rule("constant_pad_nd", varying=("pad",))
def constant_pad(call: PaddedCall) -> Array:
    x, out, value = call["self"], call.out, cast(call["value"].array, call.out.dtype)
    result = x.array
    for axis, before, after in _widths(call):
        if (before, after) == (0, 0):
            continue
        length = out.array.shape[axis]
        if not result.shape[axis]:
            return value
        if isinstance(before, int):
            edges = [(0, 0, 0)] * x.ndim
            edges[axis] = (before, length - before - result.shape[axis], 0)
            result = lax.pad(result, value, edges)
        else:
            result = taken(result, axis, line(length) - before.value)
        places = line(length, axis, x.ndim) - real(before)
        result = jnp.where((places >= 0) & (places < real(x.shape[axis])), result, value)
    return result


def _extended(call: PaddedCall, shape: Shape, lengths: tuple[int, ...], x: Array) -> Array:
    """`x`, of real sizes `shape`, reflected or replicated to buffers of these lengths."""
    for axis, before, _ in _widths(call):
        places, last = line(lengths[axis]) - real(before), real(shape[axis]) - 1
        mirrored = last - jnp.abs(last - jnp.abs(places))
        x = taken(x, axis, mirrored if call.name.startswith("reflection") else jnp.clip(places, 0, last))
    return x


_EXTENSIONS = [f"{family}_pad{rank}d" for family in ("reflection", "replication") for rank in (1, 2, 3)]


@padding_rule(*_EXTENSIONS, varying=("padding",))
def extend(call: PaddedCall) -> Array:
    return _extended(call, call["self"].shape, call.out.array.shape, call["self"].array)


@padding_rule(*(f"{name}_backward" for name in _EXTENSIONS), varying=("padding",))
def extend_backward(call: PaddedCall) -> Array:
    grad = widen(call["grad_output"].masked(0).array)
    forward: Callable[[Array], Array] = functools.partial(_extended, call, call.out.shape, grad.shape)
    return jax.vjp(forward, jnp.zeros(call.out.array.shape, grad.dtype))[1](grad)[0]
