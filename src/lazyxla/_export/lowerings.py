"""The lowerings that only an export needs. On the device these ops only touch strides, or read a size on the host.

Each gets a `Context` and then the schema's arguments. Its result is then broadcast and cast, as any lowering's is.
A size that is typed `int` may be one of JAX's symbolic sizes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.interpolation import MODES
from lazyxla._lowering.algorithms.subscripts import is_mask, strided_positions, write_at
from lazyxla._lowering.axes import Dims, Ints, assume_shape, from_order, pad_axis, surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops import indexing, resampling, view_scatter

#: An array if it depends on the data.
Index = int | Array


def _interpolate(mode: resampling.Mode, ctx: Context, x: Array, size: Ints | None, *options: Any) -> Array:
    """`interpolate` as it is called, since PyTorch's decompositions of it round otherwise than its kernels do."""
    *align_corners, scales = options
    return resampling.upsample(mode, ctx, x, ctx.out.shape[2:], *align_corners, *(scales or [None] * (x.ndim - 2)))


def _reshape(ctx: Context, x: Array, *_: object) -> Array:
    if x.size != ctx.out.size:
        x = assume_shape(ctx, x.reshape(x.size), [ctx.out.size])
    return x.reshape(ctx.out.shape)


def _squeeze(ctx: Context, x: Array, dims: Dims = None) -> Array:
    """Tracing has kept a dynamic dimension, which the CPU would drop if it were 1."""
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    for size in (x.shape[dim] for dim in named if x.ndim):
        if not isinstance(size, int):
            ctx.fail_if(jnp.asarray(size) == 1, [], ValueError, str)
    return x.reshape(ctx.out.shape)


def _from_start(index: Index, size: Index) -> Index:
    if isinstance(index, int):
        return index + size if index < 0 else index
    return jnp.where(jnp.asarray(index) < 0, jnp.asarray(index) + size, jnp.asarray(index))


def _slice(ctx: Context, x: Array, dim: int, start: Index | None, end: Index | None, step: int) -> Array:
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


def _checked(ctx: Context, index: Index, size: int) -> Index:
    index = _from_start(index, size)
    if isinstance(index, int) and surely_at_most(index + 1, size):
        return index
    index = cast(index, jnp.int64)
    ctx.fail_if((index < 0) | (index >= jnp.asarray(size)), [], IndexError, str)
    return index


def _select(ctx: Context, x: Array, dim: int, index: Index) -> Array:
    row: Array = lax.dynamic_index_in_dim(x, _checked(ctx, index, x.shape[dim]), dim % x.ndim, keepdims=False)
    return row


def _select_scatter(ctx: Context, x: Array, source: Array, dim: int, index: Index) -> Array:
    return view_scatter.select_scatter(ctx, x, source, dim, _checked(ctx, index, x.shape[dim]))


def _split(ctx: Context, x: Array, sizes: Ints, dim: int) -> list[Array]:
    pieces = zip(ctx.outs[0], itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    return [_slice(ctx.with_outs(out), x, dim, start, end, 1) for out, (start, end) in pieces]


def _diagonal(ctx: Context, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    steps = jnp.arange(ctx.out.shape[-1])
    return jnp.moveaxis(x, (dim1, dim2), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)]


def _resize(ctx: Context, x: Array, *_: object) -> Array:
    return pad_axis(x.reshape(x.size), 0, 0, ctx.out.size - x.size).reshape(ctx.out.shape)


def _places(ctx: Context, storage: Array, shape: Ints, stride: Ints, offset: int) -> Array:
    places = strided_positions(tuple(shape), stride, cast(offset, jnp.int64))
    ctx.fail_if((places >= jnp.asarray(storage.size)).any(), [], RuntimeError, str)
    return places


def as_strided(ctx: Context, base: Array, order: Ints, stride: Ints, offset: int) -> Array:
    """`base` is all of its storage, whose dimensions lie in `order`."""
    storage = base.transpose(order).reshape(base.size)
    places = _places(ctx, storage, ctx.out.shape, stride, offset)
    return jnp.take(storage, places, mode="clip") if ctx.out.size != 0 else jnp.zeros((), storage.dtype)


def as_strided_scatter(
    ctx: Context, base: Array, order: Ints, source: Array, shape: Ints, stride: Ints, offset: int | None
) -> Array:
    flat = base.transpose(order).reshape(base.size)
    storage = write_at(ctx, flat, (_places(ctx, base, shape, stride, offset or 0),), source)
    return from_order(storage, base.shape, order)


class Rows(NamedTuple):
    """The result of `nonzero`: padded to its bound, with the number of rows that are real."""

    padded: Array
    real: Array


def nonzero(x: Array) -> Rows:
    """The device would read the number of rows, which an export cannot."""
    flags = (x != 0).reshape(x.size)
    places = jnp.argsort(~flags, stable=True)
    columns: list[Array] = []
    for size in reversed(x.shape):
        places, column = jnp.divmod(places, jnp.asarray(size))
        columns.insert(0, column)
    return Rows(jnp.stack(columns, 1) if columns else jnp.zeros((1, 0), jnp.int64), flags.sum())


def _index_put(ctx: Context, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """Also takes one mask with a value for each place that it selects."""
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    after = x.shape[axis + mask.ndim :]
    count = values.shape[-len(after) - 1] if values.ndim > len(after) else 1
    if others or not is_mask(mask):
        return indexing.index_put(ctx, x, indices, values, accumulate)
    mask = assume_shape(ctx, mask, x.shape[axis : axis + mask.ndim])
    if count == 1:
        return indexing.index_put(ctx, x, [*[None] * axis, mask], values, accumulate)
    flags = cast(mask, jnp.bool_).reshape(mask.size)
    ctx.fail_if((flags.sum() != jnp.asarray(count)) & (jnp.asarray(count) != 1), [], RuntimeError, str)
    if count == 0:
        return x
    values = jnp.broadcast_to(cast(values, x.dtype), (*x.shape[:axis], count, *after))
    placed = jnp.take(values, lax.cumsum(flags.astype(jnp.int64)) - 1, axis, mode="clip").reshape(x.shape)
    return jnp.where(flags.reshape(mask.shape + (1,) * len(after)), x + placed if accumulate else placed, x)


_COPIES = ("alias", "clone", "_to_copy", "detach", "lift_fresh_copy", "expand")
_EMPTIES = ("empty.memory_format", "empty_strided", "empty_permuted")
_LOWERINGS: dict[str, Callable[..., Array | list[Array]]] = {
    **dict.fromkeys(_COPIES, lambda ctx, x, *_: x),
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze"), _reshape),
    **dict.fromkeys(("squeeze", "squeeze.dim", "squeeze.dims"), _squeeze),
    **dict.fromkeys(_EMPTIES, lambda ctx, *_: jnp.zeros((), ctx.out.dtype)),
    **{f"{name}.vec": functools.partial(_interpolate, mode) for name, mode in MODES.items()},
    "copy": lambda ctx, target, source, *_: source,
    "permute": lambda ctx, x, dims: x.transpose([dim % x.ndim for dim in dims] if x.ndim else ()),
    "_conj": lambda ctx, x: x.conj(),
    "_neg_view": lambda ctx, x: -x,
    "view.dtype": lambda ctx, x, dtype: x.view(ctx.out.dtype),
    "view_as_real": lambda ctx, x: jnp.stack([x.real, x.imag], -1),
    "view_as_complex": lambda ctx, x: lax.complex(x[..., 0], x[..., 1]),
    "slice.Tensor": _slice,
    "select.int": _select,
    "select_scatter": _select_scatter,
    "split_with_sizes": _split,
    "diagonal": _diagonal,
    "resize": _resize,
    "index_put": _index_put,
}
EXPORT_LOWERINGS = {f"aten::{name}": lowering for name, lowering in _LOWERINGS.items()}
