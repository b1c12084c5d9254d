"""Both passes of attention for some queries, all of whose scores are in memory at once."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms import bitstream
from lazyxla._lowering.algorithms.attention.problem import (
    FEATURES,
    ROWS,
    Afterwards,
    Dropout,
    Gradients,
    Operands,
    Options,
    Outcome,
)
from lazyxla._lowering.algorithms.normalizing import safe_softmax_terms
from lazyxla._lowering.algorithms.products import keep_transpose, threaded_einsum
from lazyxla._lowering.axes import surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen

#: XLA:CPU writes its own loops for a product in which each operand has a side this short.
_THIN = 3


def _by_key_head(x: Array, key: Array) -> Array:
    """Stacks the rows of the query heads that share a key head, so that keys and values need no repeating."""
    return x.reshape(*key.shape[:ROWS], -1, x.shape[-1])


def _dots(ctx: Context, query: Array, key: Array, then: Callable[[Array], Array] = lambda y: y) -> Array:
    """The dot product of each query's row with each key's, passed through `then` as `threaded_einsum` does."""
    shape = (*query.shape[:FEATURES], key.shape[ROWS])
    return threaded_einsum(ctx, "bhqe,bhke->bhqk", _by_key_head(query, key), key, lambda y: then(y.reshape(shape)))


def scores_of(ctx: Context, tile: Operands, options: Options, first: int | Array = 0) -> Array:
    """The scaled and masked scores. `first` is the position of the tile's first query."""
    query, key, mask, factor = tile.query, tile.key, tile.mask, options.factor(tile.query)
    # There are usually fewer queries to scale than scores, but a narrow float would be rounded again.
    scores = _dots(ctx, query * factor, key) if factor.dtype == query.dtype else _dots(ctx, query, key) * factor
    if options.is_causal:
        row, column = (lax.broadcasted_iota(jnp.int32, scores.shape[ROWS:], axis) for axis in (0, 1))
        scores = jnp.where(row + first >= column, scores, -jnp.inf)
    if mask is not None:
        scores += cast(jnp.where(mask, jnp.float32(0), -jnp.inf) if mask.dtype == jnp.bool_ else mask, scores.dtype)
    is_visible = tile.in_one_segment()
    return scores if is_visible is None else jnp.where(is_visible, scores, -jnp.inf)


def sum_over_keys(ctx: Context, weights: Array, rows: Array, total: Array | float = 1.0) -> Array:
    """For each query, the weighted sum of the keys' rows, divided by its `total`."""
    shape = (*weights.shape[:FEATURES], rows.shape[FEATURES])
    weights = _by_key_head(cast(weights, rows.dtype), rows)
    return threaded_einsum(ctx, "bhqk,bhke->bhqe", weights, rows, lambda y: y.reshape(shape) / total)


def _sum_over_queries(ctx: Context, weights: Array, rows: Array, key: Array) -> Array:
    """For each key, the weighted sum of the queries' rows."""
    weights, rows = _by_key_head(cast(weights, rows.dtype), key), _by_key_head(rows, key)
    if ctx.platform != "cpu":
        return threaded_einsum(ctx, "bhqk,bhqe->bhke", weights, rows)
    # Transposing the rows and the result moves less than transposing the weights.
    sums = threaded_einsum(ctx, "bheq,bhqk->bhek", rows.mT, weights)
    # Behind a barrier, XLA:CPU makes the transpose the product's layout, and its loops for thin matrices then abort.
    is_thin = any(surely_at_most(size, _THIN) for size in (*sums.shape[ROWS:], rows.shape[ROWS]))
    return (sums if is_thin else keep_transpose(ctx, sums)).mT


def _dropping(tile: Operands, dropout: Dropout | None) -> Callable[[Array], Array]:
    """Dropout, as a function of an array in the shape of the scores."""
    if dropout is None or tile.row_numbers is None:
        return lambda x: x
    probability, seed, row_length = dropout
    draws = bitstream.uniform_in_rows(seed, tile.row_numbers, tile.key.shape[ROWS], row_length)
    is_kept = draws < cast(1 - probability, draws.dtype)
    return lambda x: x * jnp.where(is_kept, cast(1 / (1 - probability), x.dtype), 0)


def forward(ctx: Context, tile: Operands, options: Options, first: int | Array) -> Outcome:
    weights, total, logsumexp = safe_softmax_terms(scores_of(ctx, tile, options, first), -1)
    output = sum_over_keys(ctx, _dropping(tile, options.dropout)(weights), tile.value, total)
    return Outcome(output, logsumexp)


def backward(
    ctx: Context, tile: Operands, options: Options, first: int | Array, after: Afterwards, wants_mask: bool
) -> Gradients:
    grad, output, logsumexp = after
    scores, drop = scores_of(ctx, tile, options, first), _dropping(tile, options.dropout)
    if logsumexp is None:
        weights, total, _ = safe_softmax_terms(scores, -1)
        weights /= total
    else:
        weights = jnp.exp(scores - logsumexp)
    expected, factor = (widen(grad) * widen(output)).sum(-1, keepdims=True), options.factor(tile.query)
    if options.dropout or wants_mask:
        grad_scores = weights * (drop(_dots(ctx, grad, tile.value)) - expected)
        grad_dots = grad_scores * factor
    else:  # On the CPU this arithmetic joins the product's kernel.
        grad_dots = _dots(ctx, grad, tile.value, lambda y: weights * (y - expected) * factor)
    grad_mask = None
    if wants_mask and tile.mask is not None:
        grad_mask = grad_scores.sum([axis for axis, size in enumerate(tile.mask.shape) if size == 1], keepdims=True)
    grad_key = _sum_over_queries(ctx, grad_dots, tile.query, tile.key)
    grad_value = _sum_over_queries(ctx, drop(weights), grad, tile.key)
    return Gradients(sum_over_keys(ctx, grad_dots, tile.key), grad_key, grad_value, grad_mask)
