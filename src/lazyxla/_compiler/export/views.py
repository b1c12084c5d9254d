"""Lowerings of the ops that need none on the device, where they only touch a storage or its strides.

Each gets its result's type and then the schema's arguments. The result is then broadcast and cast to that type.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

VIEWS: dict[str, Callable[..., Any]] = {}


def _view(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        VIEWS.update((f"aten::{name}", function) for name in names)
        return function

    return add


@_view("alias", "clone", "_to_copy", "detach", "lift_fresh_copy", "expand")
def same(out: Any, x: Array, *_: Any) -> Array:
    return x


@_view("copy")
def copy(out: Any, target: Array, source: Array, *_: Any) -> Array:
    return source


@_view("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def reshape(out: Any, x: Array, *_: Any) -> Array:
    return x.reshape(out.shape)


@_view("permute")
def permute(out: Any, x: Array, dims: Sequence[int]) -> Array:
    return x.transpose([dim % x.ndim for dim in dims] if x.ndim else ())


def _from_start(index: Any, size: Any) -> Any:
    return index + size if jax.core.min_dim(index, 0) == index and index != 0 else index


@_view("slice.Tensor")
def slice_(out: Any, x: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    if out.shape[dim] == 0:
        return jnp.zeros(out.shape, x.dtype)
    start = jax.core.max_dim(_from_start(0 if start is None else start, x.shape[dim]), 0)
    span = lax.dynamic_slice_in_dim(x, start, (out.shape[dim] - 1) * step + 1, dim % x.ndim)
    return span if step == 1 else lax.slice_in_dim(span, 0, None, step, dim % x.ndim)


@_view("select.int")
def select(out: Any, x: Array, dim: int, index: Any) -> Array:
    return lax.dynamic_index_in_dim(x, index, dim % x.ndim, keepdims=False)


@_view("split_with_sizes")
def split(out: Any, x: Array, sizes: Sequence[Any], dim: int) -> list[Array]:
    return list(lax.split(x, sizes, dim % x.ndim))


@_view("diagonal")
def diagonal(out: Any, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    steps = jnp.arange(out.shape[-1])
    return jnp.moveaxis(x, (dim1, dim2), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)]


@_view("empty.memory_format", "empty_strided", "empty_permuted")
def empty(out: Any, *_: Any) -> Array:
    return jnp.zeros((), out.dtype)


@_view("view_as_real")
def view_as_real(out: Any, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@_view("view_as_complex")
def view_as_complex(out: Any, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@_view("_conj")
def conjugate(out: Any, x: Array) -> Array:
    return x.conj()


def as_strided(x: Array, order: Sequence[int], size: Sequence[Any], stride: Sequence[Any], offset: Any) -> Array:
    """`x` is all of its storage, whose dimensions lie in `order`."""
    terms = (lax.broadcasted_iota(jnp.int64, tuple(size), dim) * step for dim, step in enumerate(stride))
    return x.transpose(order).reshape(-1)[sum(terms, jnp.asarray(offset or 0))]
