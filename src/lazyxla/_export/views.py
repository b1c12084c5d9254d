"""The ops that need no lowering on the device, where they only touch a storage or its strides."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._export.forms import form
from lazyxla._lowering.algorithms.subscripts import strided_positions, write_at
from lazyxla._lowering.axes import assume_shape, from_order, pad_axis, surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops import view_scatter


@form("alias", "clone", "_to_copy", "detach", "lift_fresh_copy", "expand")
def same(ctx: Context, x: Array, *_: Any) -> Array:
    return x


@form("copy")
def copy(ctx: Context, target: Array, source: Array, *_: Any) -> Array:
    return source


@form("view", "_unsafe_view", "unsqueeze")
def reshape(ctx: Context, x: Array, *_: Any) -> Array:
    if x.size != ctx.out.size:
        x = assume_shape(ctx, x.reshape(x.size), [ctx.out.size])
    return x.reshape(ctx.out.shape)


@form("permute")
def permute(ctx: Context, x: Array, dims: Sequence[int]) -> Array:
    return x.transpose([dim % x.ndim for dim in dims] if x.ndim else ())


@form("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(ctx: Context, x: Array, dims: Any = None) -> Array:
    """Tracing has kept a dynamic dimension, which the CPU would drop if it were 1."""
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    for size in (x.shape[dim] for dim in named if x.ndim):
        if not isinstance(size, int):
            ctx.fail_if(jnp.asarray(size) == 1, [], ValueError, str)
    return x.reshape(ctx.out.shape)


def _from_start(index: Any, size: Any) -> Any:
    if isinstance(index, int):
        return index + size if index < 0 else index
    return jnp.where(jnp.asarray(index) < 0, jnp.asarray(index) + size, jnp.asarray(index))


@form("slice.Tensor")
def slice_(ctx: Context, x: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    axis, count = dim % x.ndim, ctx.out.shape[dim]
    if count == 0:
        return jnp.zeros(ctx.out.shape, x.dtype)
    start = _from_start(0 if start is None else start, x.shape[axis])
    if isinstance(start, int) and isinstance(count, int) and isinstance(x.shape[axis], int):
        return lax.slice_in_dim(x, max(start, 0), max(start, 0) + (count - 1) * step + 1, step, axis)
    # Tracing took every size for at least 2. This holds its count to the slice's own, so JAX need prove no bounds.
    size = cast(x.shape[axis], jnp.int64)
    start, end = (
        jnp.clip(cast(at, jnp.int64), 0, size) for at in (start, size if end is None else _from_start(end, size))
    )
    ctx.fail_if(jnp.maximum(end - start + step - 1, 0) // step != jnp.asarray(count), [], ValueError, str)
    if step == 1 and surely_at_most(count, x.shape[axis]):
        return lax.dynamic_slice_in_dim(x, start, count, axis)
    return jnp.take(x, start + lax.iota(jnp.int64, count) * step, axis, mode="clip")


def _checked(ctx: Context, index: Any, size: Any) -> Any:
    index = _from_start(index, size)
    if isinstance(index, int) and surely_at_most(index + 1, size):
        return index
    index = cast(index, jnp.int64)
    ctx.fail_if((index < 0) | (index >= jnp.asarray(size)), [], IndexError, str)
    return index


@form("select.int")
def select(ctx: Context, x: Array, dim: int, index: Any) -> Array:
    return lax.dynamic_index_in_dim(x, _checked(ctx, index, x.shape[dim]), dim % x.ndim, keepdims=False)


@form("select_scatter")
def select_scatter(ctx: Context, x: Array, source: Array, dim: int, index: Any) -> Array:
    return view_scatter.select_scatter(ctx, x, source, dim, _checked(ctx, index, x.shape[dim]))


@form("split_with_sizes")
def split(ctx: Context, x: Array, sizes: Sequence[Any], dim: int) -> list[Array]:
    pieces = zip(ctx.outs[0], itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    return [slice_(ctx.with_outs(out), x, dim, start, end, 1) for out, (start, end) in pieces]


@form("diagonal")
def diagonal(ctx: Context, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    steps = jnp.arange(ctx.out.shape[-1])
    return jnp.moveaxis(x, (dim1, dim2), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)]


@form("empty.memory_format", "empty_strided", "empty_permuted")
def empty(ctx: Context, *_: Any) -> Array:
    return jnp.zeros((), ctx.out.dtype)


@form("view_as_real")
def view_as_real(ctx: Context, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@form("view_as_complex")
def view_as_complex(ctx: Context, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@form("_conj")
def conjugate(ctx: Context, x: Array) -> Array:
    return x.conj()


@form("_neg_view")
def negate(ctx: Context, x: Array) -> Array:
    return -x


@form("view.dtype")
def reinterpret(ctx: Context, x: Array, dtype: Any) -> Array:
    return x.view(ctx.out.dtype)


@form("resize")
def resize(ctx: Context, x: Array, *_: Any) -> Array:
    return pad_axis(x.reshape(x.size), 0, 0, ctx.out.size - x.size).reshape(ctx.out.shape)


def _places(ctx: Context, storage: Array, shape: Sequence[Any], stride: Sequence[Any], offset: Any) -> Array:
    places = strided_positions(tuple(shape), stride, cast(offset, jnp.int64))
    ctx.fail_if((places >= jnp.asarray(storage.size)).any(), [], RuntimeError, str)
    return places


def as_strided(ctx: Context, base: Array, order: Sequence[int], stride: Sequence[Any], offset: Any) -> Array:
    """`base` is all of its storage, whose dimensions lie in `order`."""
    storage = base.transpose(order).reshape(base.size)
    places = _places(ctx, storage, ctx.out.shape, stride, offset)
    return jnp.take(storage, places, mode="clip") if ctx.out.size != 0 else jnp.zeros((), storage.dtype)


def as_strided_scatter(
    ctx: Context, base: Array, order: Sequence[int], source: Array, shape: Any, stride: Any, offset: Any
) -> Array:
    flat = base.transpose(order).reshape(base.size)
    storage = write_at(ctx, flat, (_places(ctx, base, shape, stride, offset or 0),), source)
    return from_order(storage, base.shape, order)
