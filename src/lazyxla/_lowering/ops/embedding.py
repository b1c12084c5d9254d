"""Looking up rows of a table."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import checked_index, read_at, reduce_at, write_at
from lazyxla._lowering.context import Context
from lazyxla._lowering.ops.reductions import renorm
from lazyxla._lowering.registry import lowering


@lowering("embedding")
def embedding(
    ctx: Context, weight: Array, indices: Array, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Array:
    """The options shape only the gradient."""
    return read_at(weight, (checked_index(ctx, indices, weight.shape[0], IndexError),))


@lowering("embedding_dense_backward")
def embedding_dense_backward(
    ctx: Context, grad: Array, indices: Array, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    rows = jnp.where(indices == padding_idx, num_weights, indices).ravel()
    total = reduce_at(jnp.zeros(ctx.out.shape, grad.dtype), (rows,), grad.reshape(rows.size, grad.shape[-1]), "sum")
    if scale_grad_by_freq:
        uses = reduce_at(jnp.zeros(num_weights, jnp.int32), (rows,), 1, "sum")
        total /= jnp.maximum(uses, 1).astype(total.dtype)[:, None]
    return total


@lowering("embedding_renorm", static=("norm_type",))
def embedding_renorm(ctx: Context, weight: Array, indices: Array, max_norm: Array, norm_type: float) -> Array:
    at = (checked_index(ctx, indices.ravel(), weight.shape[0], IndexError, wrap=True),)
    return write_at(ctx, weight, at, renorm(ctx, read_at(weight, at), norm_type, 0, max_norm))
