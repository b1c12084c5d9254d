"""Ops on runs of consecutive elements, whose lengths are known only at run time."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import Subscript, identity_of, read_or_zero, reduce_at, segment_ids
from lazyxla._lowering.axes import pad_axis, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.registry import lowering


def offsets_of(ctx: Context, lengths: Array | None, size: int | Array | None) -> Array:
    """The bounds of segments of these lengths, which must add up to `size` if that is given."""
    assert lengths is not None
    offsets = pad_axis(jnp.cumsum(lengths, -1), -1, 1, 0)
    if size is not None:
        total = offsets[..., -1]
        ctx.check(lengths < 0, lengths, RuntimeError, f"{ctx.name}: the length {{value}} is negative")
        ctx.check(
            total != size, total, RuntimeError, f"{ctx.name}: the lengths add up to {{value}}, not {{size}}", size
        )
    return offsets


@lowering("lazyxla::repeat_interleave")
def repeat_interleave(ctx: Context, repeats: Array, output_size: int, real_size: int | Array | None = None) -> Array:
    """`real_size` is for a result that is padded."""
    return segment_ids(offsets_of(ctx, repeats, output_size if real_size is None else real_size)[:-1], output_size)


def _segments(offsets: Array, data: Array) -> tuple[Subscript, Array]:
    """Where each slice of `data` goes in the result (past its end, if nowhere), and each segment's length."""
    axis = offsets.ndim - 1
    ids = segment_ids(offsets, data.shape[axis])
    at = (*(positions(ids.shape, row) for row in range(axis)), jnp.where(ids < 0, offsets.shape[-1], ids))
    return at, jnp.expand_dims(jnp.diff(offsets), range(offsets.ndim, data.ndim))


@lowering("lazyxla::segment_reduce")
def segment_reduce(
    ctx: Context,
    data: Array,
    reduction: str,
    lengths: Array | None,
    indices: Array | None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: Array | None,
) -> Array:
    if offsets is None:
        offsets = offsets_of(ctx, lengths, None if unsafe else data.shape[axis])
    at, lengths = _segments(offsets, data)
    start = identity_of(reduction, data.dtype) if initial is None else cast(initial, data.dtype)
    result = reduce_at(jnp.full(ctx.out.shape, start), at, data, reduction)
    if reduction == "mean":
        return result / (lengths if initial is None else jnp.maximum(lengths, 1)).astype(result.dtype)
    return result


@lowering("_segment_reduce_backward")
def segment_reduce_backward(
    ctx: Context,
    grad: Array,
    result: Array,
    data: Array,
    reduction: str,
    lengths: Array | None,
    offsets: Array | None,
    axis: int,
    initial: Array | None,
) -> Array:
    if offsets is None:
        offsets = offsets_of(ctx, lengths, None)
    grad, result, data = widen(grad), widen(result), widen(data)
    at, lengths = _segments(offsets, data)

    def spread(per_segment: Array) -> Array:
        return read_or_zero(per_segment, at)

    def count(mask: Array) -> Array:
        return reduce_at(jnp.zeros_like(grad), at, mask, "sum")

    if reduction == "sum":
        return spread(grad)
    if reduction == "mean":
        return spread(grad / lengths.astype(grad.dtype))
    if reduction == "prod":
        # Dividing the product by a zero or NaN factor would not give the product of the others.
        zero, nan = data == 0, jnp.isnan(data)
        start = jnp.full_like(grad, 1 if initial is None else initial)
        others = spread(grad * reduce_at(start, at, jnp.where(zero | nan, 1, data), "prod"))
        others = jnp.where(spread(count(zero)) > zero, others * 0, others)
        others = jnp.where(spread(count(nan)) > nan, jnp.nan, others)
        return jnp.where(zero | nan, others, spread(grad * result) / data)
    chosen = (data == spread(result)) | jnp.isnan(data)
    # The CPU shares only a positive gradient among ties.
    return jnp.where(chosen, spread(jnp.where(grad > 0, grad / count(chosen), grad)), 0)
