"""Looking up rows of a table, one by one or in bags that are reduced to a sum, a mean or a maximum."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import (
    as_index,
    checked_index,
    read_at,
    read_or_zero,
    reduce_at,
    segment_ids,
    write_at,
)
from lazyxla._lowering.axes import pad_axis, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import widen
from lazyxla._lowering.ops.reductions import renorm
from lazyxla._lowering.registry import Unsupported, lowering

#: The values of the `mode` argument.
_SUM, _MEAN, _MAX = range(3)


@lowering("embedding")
def embedding(
    ctx: Context, weight: Array, indices: Array, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Array:
    """The options matter only to the gradient."""
    return read_at(weight, (checked_index(ctx, indices, weight.shape[0], IndexError),))


@lowering("embedding_dense_backward")
def embedding_dense_backward(
    ctx: Context, grad: Array, indices: Array, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    rows = jnp.where(indices == padding_idx, num_weights, as_index(ctx, indices, num_weights)).ravel()
    total = reduce_at(jnp.zeros(ctx.out.shape, grad.dtype), (rows,), grad.reshape(rows.size, grad.shape[-1]), "sum")
    if scale_grad_by_freq:
        uses = reduce_at(jnp.zeros(num_weights, jnp.int32), (rows,), 1, "sum")
        total /= jnp.maximum(uses, 1).astype(total.dtype)[:, None]
    return total


@lowering("embedding_renorm", static=("norm_type",))
def embedding_renorm(ctx: Context, weight: Array, indices: Array, max_norm: Array, norm_type: float) -> Array:
    at = (checked_index(ctx, indices.ravel(), weight.shape[0], IndexError, wrap=True),)
    return write_at(ctx, weight, at, renorm(ctx, read_at(weight, at), norm_type, 0, max_norm))


def check_offsets(ctx: Context, offsets: Array, size: int | Array) -> None:
    bad = (offsets > jnp.append(offsets[1:], size)) | ((jnp.arange(offsets.size) == 0) & (offsets != 0))
    message = f"{ctx.name}: offsets must rise from 0 to at most {{size}}, but one is {{value}}"
    ctx.check(bad, offsets, RuntimeError, message, size)


def _bag_maxima(rows: Array, indices: Array, bags: Array, sizes: Array) -> tuple[Array, Array]:
    """Each bag's maximum and the first index that has it, or zeros for an empty bag."""
    count, shape = rows.shape[0], (sizes.size, rows.shape[1])
    turn = jnp.arange(count, dtype=bags.dtype)
    # The CPU starts from a bag's first row and takes any that is greater, so NaN wins only if it comes first.
    opens_bag = read_or_zero(reduce_at(jnp.full(sizes.size, count, turn.dtype), (bags,), turn, "amin"), bags) == turn
    key = jnp.where(jnp.isnan(rows), jnp.where(opens_bag[:, None], jnp.inf, -jnp.inf).astype(rows.dtype), rows)
    best = reduce_at(jnp.full(shape, -jnp.inf, rows.dtype), (bags,), key, "amax")
    candidates = jnp.where(key == read_or_zero(best, bags), turn[:, None], count)
    winner = reduce_at(jnp.full(shape, count, turn.dtype), (bags,), candidates, "amin")
    return jnp.take_along_axis(rows, winner, 0, mode="fill", fill_value=0), read_or_zero(indices, winner)


@lowering("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    ctx: Context,
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Array, ...]:
    """Returns the bags, then what the gradient needs: each index's bag, the bags' sizes and their maxima's rows."""
    check_offsets(ctx, offsets, indices.size)
    if indices.size == 0 or ctx.out.size == 0:
        return tuple(jnp.zeros_like(out) for out in ctx.outs)
    indices = checked_index(ctx, indices.ravel(), weight.shape[0], RuntimeError)
    count = ctx.out.shape[0]
    owners = segment_ids(offsets, indices.size)
    bags = jnp.where(indices == padding_idx, count, owners)
    sizes = reduce_at(jnp.zeros(count, bags.dtype), (bags,), 1, "sum")
    rows = widen(read_at(weight, (indices,)))
    if per_sample_weights is not None:
        rows *= widen(per_sample_weights).reshape(-1, 1)
    if mode == _MAX:
        result, winners = _bag_maxima(rows, indices, bags, sizes)
    else:
        result = reduce_at(jnp.zeros(ctx.out.shape, rows.dtype), (bags,), rows, "sum")
    if mode == _MEAN:
        result /= jnp.maximum(sizes, 1).astype(result.dtype)[:, None]
    if mode == _SUM:
        # The CPU does not fill in the results that the gradient of a sum does not need.
        return result, owners[: ctx.outs[1].size], jnp.asarray(0), jnp.asarray(0)

    def sizes_as(out: jax.ShapeDtypeStruct) -> Array:
        """PyTorch sometimes adds an entry for the closing offset."""
        return pad_axis(sizes, 0, 0, out.size - count)

    return result, owners, sizes_as(ctx.outs[2]), winners if mode == _MAX else sizes_as(ctx.outs[3])


@lowering("_embedding_bag_dense_backward")
def embedding_bag_dense_backward(
    ctx: Context,
    grad: Array,
    indices: Array,
    bags: Array,
    sizes: Array,
    winners: Array,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Array | None,
    padding_idx: int,
) -> Array:
    grad, indices = widen(grad), indices.ravel()
    total = jnp.zeros(ctx.out.shape, grad.dtype)
    if grad.size == 0 or indices.size == 0:
        return total
    if mode == _MAX:
        winners = jnp.where(sizes[:, None] > 0, winners, num_weights)
        return reduce_at(total, (winners, positions(grad.shape, 1)), grad, "sum")
    if scale_grad_by_freq:
        raise Unsupported("the CPU divides by the frequencies of other rows than CUDA does")
    if mode == _MEAN:
        grad /= jnp.maximum(sizes, 1).astype(grad.dtype)[:, None]
    rows = read_or_zero(grad, bags)
    if per_sample_weights is not None:
        rows *= widen(per_sample_weights).reshape(-1, 1)
    return reduce_at(total, (jnp.where(indices == padding_idx, num_weights, indices),), rows, "sum")


@lowering("_embedding_bag_backward")
def embedding_bag_backward(ctx: Context, grad: Array, indices: Array, offsets: Array, bags: Array, *rest: Any) -> Array:
    """Finds each index's bag again, because the forward pass of a sum may have left `bags` empty."""
    *options, _sparse, per_sample_weights, padding_idx = rest  # A sparse gradient is recorded as other ops.
    dense_options = *options, per_sample_weights, padding_idx
    return embedding_bag_dense_backward(ctx, grad, indices, segment_ids(offsets, indices.size), *dense_options)


@lowering("_embedding_bag_per_sample_weights_backward")
def embedding_bag_per_sample_weights_backward(
    ctx: Context, grad: Array, weight: Array, indices: Array, offsets: Array, bags: Array, mode: int, padding_idx: int
) -> Array:
    products = widen(read_or_zero(grad, segment_ids(offsets, indices.size))) * widen(read_or_zero(weight, indices))
    return jnp.where(indices == padding_idx, 0, products.sum(1))
