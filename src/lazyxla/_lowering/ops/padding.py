"""Padding with a constant, a reflection or the edge. A negative width crops."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms import sliding
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.registry import lowering


def _widths(ndim: int, padding: Sequence[int]) -> list[tuple[int, int]]:
    """A pair for each axis, from PyTorch's flat list that starts at the last one."""
    pairs = list(zip(padding[::2], padding[1::2]))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


@lowering("constant_pad_nd")
def constant_pad(ctx: Context, x: Array, padding: Sequence[int], value: Array) -> Array:
    pad = sliding.pad if ctx.platform == "cpu" else lax.pad
    return pad(x, cast(value, x.dtype), [(before, after, 0) for before, after in _widths(x.ndim, padding)])


def _extend(mode: str, ctx: Context, x: Array, padding: Sequence[int]) -> Array:
    # Cropping comes last, since one side may reflect what the other side loses.
    extended = jnp.pad(x, _widths(x.ndim, [max(width, 0) for width in padding]), mode)
    return constant_pad(ctx, extended, [min(width, 0) for width in padding], jnp.zeros((), x.dtype))


def _extend_backward(mode: str, ctx: Context, grad: Array, x: jax.ShapeDtypeStruct, padding: Sequence[int]) -> Array:
    grad = widen(grad)
    forward = functools.partial(_extend, mode, ctx, padding=padding)
    return jax.vjp(forward, jnp.zeros(x.shape, grad.dtype))[1](grad)[0]


for _family, _mode in {"reflection": "reflect", "replication": "edge"}.items():
    _names = [f"{_family}_pad{rank}d" for rank in (1, 2, 3)]
    lowering(*_names)(functools.partial(_extend, _mode))
    lowering(*(f"{name}_backward" for name in _names), like=("self",))(functools.partial(_extend_backward, _mode))
