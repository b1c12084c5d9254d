"""Window functions for signal processing."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath
from lazyxla._lowering.ops.bessel import i0
from lazyxla._lowering.registry import lowering

# Each shape is a function of a position that runs from 0 to 2 across the window.


def bartlett(position: Array) -> Array:
    return jnp.minimum(position, 2 - position)


def blackman(position: Array) -> Array:
    return 0.42 - 0.5 * jnp.cos(math.pi * position) + 0.08 * jnp.cos(2 * math.pi * position)


def hamming(position: Array, alpha: Array | float = 0.54, beta: Array | float = 0.46) -> Array:
    return alpha - beta * jnp.cos(math.pi * position)


def kaiser(position: Array, beta: Array | float = 12.0) -> Array:
    return i0(beta * jnp.sqrt(jnp.abs(position * (2 - position)))) / i0(cast(beta, position.dtype))


def window(
    shape: Callable[..., Array], ctx: Context, length: int, *arguments: ArrayLike, real_length: Array | None = None
) -> Array:
    """`real_length` is for a result that is padded."""
    # The schemas end in dtype, layout, device and pin_memory. The shortest has no `periodic`, which is then True.
    periodic, *parameters = arguments[:-4] or (True,)
    if length == 1:
        return jnp.ones(1, ctx.out.dtype)
    dtype = opmath(ctx.out.dtype)
    points = length if real_length is None else real_length
    position = lax.iota(dtype, length) * cast(2 / (points if periodic else points - 1), dtype)
    values = shape(position, *(cast(parameter, dtype) for parameter in parameters))
    return values if real_length is None else jnp.where(real_length == 1, 1, values)


SHAPES: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "bartlett": (bartlett, ()),
    "blackman": (blackman, ()),
    "hamming": (hamming, (".periodic_alpha", ".periodic_alpha_beta")),
    "hann": (partial(hamming, alpha=0.5, beta=0.5), ()),
    "kaiser": (kaiser, (".beta",)),
}
for name, (shape, overloads) in SHAPES.items():
    lowering(*(f"{name}_window{overload}" for overload in ("", ".periodic", *overloads)))(partial(window, shape))
