"""Scaled dot-product attention, and the fused ops that transformer modules call in evaluation mode."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.normalizing import layer_norm, safe_softmax_terms, softmax
from lazyxla._lowering.algorithms.products import keep_transpose, linear, threaded_einsum
from lazyxla._lowering.axes import is_symbolic, pad_axis, surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath, widen
from lazyxla._lowering.fusion import unfused
from lazyxla._lowering.ops.activations import relu
from lazyxla._lowering.registry import lowering

#: The `mask_type` of a [batch, key] mask. The other types broadcast against the scores as they are.
_KEY_PADDING = 1

#: With more scores than this the CPU loops over the heads, which costs a copy of each operand.
_MOST_SCORES = 1 << 24
_SCORES_AT_A_TIME = 1 << 21
#: Causal attention is cut into blocks of queries. Each block has kernels of its own to compile.
_LEAST_BLOCK, _MOST_BLOCKS = 256, 4
#: XLA:CPU writes its own loops for a product in which each operand has a side this short.
_THIN = 3

Results = tuple[Array, ...]


def _scale(query: Array, scale: Array | None) -> Array:
    if scale is not None:
        return cast(scale, opmath(query.dtype))
    size = query.shape[-1]
    return cast((cast(size, jnp.float64) if is_symbolic(size) else size) ** -0.5, opmath(query.dtype))


def _by_key_head(x: Array, key: Array) -> Array:
    """Stacks the rows of the query heads that share a key head, so that keys and values need no repeating."""
    return x.reshape(*key.shape[:2], -1, x.shape[-1])


def _dots(ctx: Context, query: Array, key: Array, then: Callable[[Array], Array] = lambda y: y) -> Array:
    """The dot product of each query's row with each key's, passed through `then` as `threaded_einsum` does."""
    shape = (*query.shape[:3], key.shape[2])
    return threaded_einsum(ctx, "bhqe,bhke->bhqk", _by_key_head(query, key), key, lambda y: then(y.reshape(shape)))


def _scores(
    ctx: Context, query: Array, key: Array, first: int | None, mask: Array | None, scale: Array | None
) -> Array:
    """The scaled and masked scores. `first` is the position of the first query in causal attention, or else None."""
    factor = _scale(query, scale)
    # There are usually fewer queries to scale than scores, but a narrow float would be rounded again.
    scores = _dots(ctx, query * factor, key) if factor.dtype == query.dtype else _dots(ctx, query, key) * factor
    if first is not None:
        scores = jnp.where(jnp.tri(query.shape[2], key.shape[2], first, dtype=bool), scores, -jnp.inf)
    return scores if mask is None else scores + cast(mask, scores.dtype)


def _sum_over_keys(ctx: Context, weights: Array, rows: Array, total: Array | float = 1.0) -> Array:
    """For each query, the weighted sum of the keys' rows, divided by its `total`."""
    shape = (*weights.shape[:3], rows.shape[3])
    weights = _by_key_head(cast(weights, rows.dtype), rows)
    return threaded_einsum(ctx, "bhqk,bhke->bhqe", weights, rows, lambda y: y.reshape(shape) / total)


def _sum_over_queries(ctx: Context, weights: Array, rows: Array, key: Array) -> Array:
    """For each key, the weighted sum of the queries' rows."""
    # Transposing the rows and the result moves less than transposing the weights.
    columns = _by_key_head(rows, key).mT
    sums = threaded_einsum(ctx, "bheq,bhqk->bhek", columns, _by_key_head(cast(weights, rows.dtype), key))
    # Behind a barrier, XLA:CPU makes the transpose the product's layout, and its loops for thin matrices then abort.
    is_thin = any(surely_at_most(size, _THIN) for size in (*sums.shape[2:], columns.shape[3]))
    return (sums if is_thin else keep_transpose(ctx, sums)).mT


def _largest_divisor(count: int, limit: int) -> int:
    return next(part for part in range(max(min(count, limit), 1), 0, -1) if count % part == 0)


def _by_heads(
    ctx: Context, function: Callable[..., Results], query: Array, key: Array, *others: Array | None
) -> Results:
    """`function` of its operands, for a few heads at a time if all of their scores would not fit the CPU's cache."""
    batch, heads = key.shape[:2]
    scores = math.prod(query.shape[:3]) * key.shape[2]
    if ctx.platform != "cpu" or scores <= _MOST_SCORES:
        return function(query, key, *others)
    fitting = _SCORES_AT_A_TIME * batch * heads // scores
    parts = batch // _largest_divisor(batch, fitting // heads), heads // _largest_divisor(heads, fitting)

    def part_of(x: Array, index: Array) -> Array:
        for axis, position in enumerate(divmod(index, parts[1])):
            if x.shape[axis] > 1:
                size = x.shape[axis] // parts[axis]
                x = lax.dynamic_slice_in_dim(x, position * size, size, axis, allow_negative_indices=False)
        return x

    def for_part(index: Array) -> Results:
        return function(*(None if x is None else part_of(x, index) for x in (query, key, *others)))

    return tuple(x.reshape(batch, -1, *x.shape[3:]) for x in lax.map(for_part, jnp.arange(math.prod(parts))))


def _query_blocks(ctx: Context, query: Array, is_causal: bool, mask: Array | None) -> list[tuple[slice, slice]]:
    """Runs of queries, each with the keys that it can see. Causal attention then skips much of the masked half."""
    length = query.shape[2]
    count = min(length // _LEAST_BLOCK, _MOST_BLOCKS) if ctx.platform == "cpu" else 1
    if not is_causal or mask is not None or count < 2:
        return [(slice(0, None), slice(None))]
    edges = [length * block // count for block in range(count + 1)]
    return [(slice(start, end), slice(end)) for start, end in itertools.pairwise(edges)]


def _with_four_dimensions(mask: Array | None) -> Array | None:
    return None if mask is None else mask.reshape((1,) * (4 - mask.ndim) + mask.shape)


@lowering("_scaled_dot_product_flash_attention_for_cpu", static=("dropout_p",))
def attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    mask: Array | None,
    scale: Array | None,
) -> Results:
    def attend(query: Array, key: Array, value: Array, mask: Array | None) -> Results:
        outputs, logsumexps = [], []
        for rows, seen in _query_blocks(ctx, query, is_causal, mask):
            scores = _scores(ctx, query[:, :, rows], key[:, :, seen], rows.start if is_causal else None, mask, scale)
            weights, total, logsumexp = safe_softmax_terms(scores, -1)
            outputs.append(_sum_over_keys(ctx, weights, value[:, :, seen], total))
            logsumexps.append(logsumexp.squeeze(-1))
        return jnp.concatenate(outputs, 2), jnp.concatenate(logsumexps, 2)

    def forward(query: Array) -> Results:
        return _by_heads(ctx, attend, query, key, value, _with_four_dimensions(mask))

    return unfused(ctx, forward, query, math.prod(query.shape[:3]) * key.shape[2])


@lowering("_scaled_dot_product_flash_attention_for_cpu_backward", static=("dropout_p",))
def attention_backward(
    ctx: Context,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    logsumexp: Array,
    dropout_p: float,
    is_causal: bool,
    mask: Array | None,
    scale: Array | None,
) -> Results:
    def of_block(first: int, mask: Array | None, key: Array, value: Array, *by_query: Array) -> Results:
        query, grad, output, logsumexp = by_query
        weights = jnp.exp(_scores(ctx, query, key, first if is_causal else None, mask, scale) - logsumexp[..., None])
        expected = (widen(grad) * widen(output)).sum(-1, keepdims=True)
        grad_scores = _dots(ctx, grad, value, lambda y: weights * (y - expected) * _scale(query, scale))
        grad_key = _sum_over_queries(ctx, grad_scores, query, key)
        grad_value = _sum_over_queries(ctx, weights, grad, key)
        return _sum_over_keys(ctx, grad_scores, key), grad_key, grad_value

    def of_heads(query: Array, key: Array, value: Array, mask: Array | None, *by_query: Array) -> Results:
        blocks = [
            of_block(rows.start, mask, key[:, :, seen], value[:, :, seen], *(x[:, :, rows] for x in (query, *by_query)))
            for rows, seen in _query_blocks(ctx, query, is_causal, mask)
        ]
        grad_query, *by_key = zip(*blocks)
        padded = ([pad_axis(x, 2, 0, key.shape[2] - x.shape[2]) for x in parts] for parts in by_key)
        return jnp.concatenate(grad_query, 2), *(functools.reduce(jnp.add, parts) for parts in padded)

    def gradients(grad: Array) -> Results:
        return _by_heads(ctx, of_heads, query, key, value, _with_four_dimensions(mask), grad, output, logsumexp)

    return unfused(ctx, gradients, grad, logsumexp.size * key.shape[2])


@lowering("_native_multi_head_attention")
def multi_head_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    width: int,
    heads: int,
    qkv_weight: Array,
    qkv_bias: Array,
    out_weight: Array,
    out_bias: Array,
    mask: Array | None,
    need_weights: bool = False,
    average_weights: bool = False,
    mask_type: int | None = None,
) -> tuple[Array, Array | None]:
    query, key, value = (
        linear(x, weight, bias).reshape(*x.shape[:2], heads, width // heads).swapaxes(1, 2)
        for x, weight, bias in zip((query, key, value), jnp.split(qkv_weight, 3), jnp.split(qkv_bias, 3))
    )
    scores = _scores(ctx, query, key, None, None, None)
    if mask is not None:
        hidden = mask[:, None, None] if mask.ndim == 2 and mask_type == _KEY_PADDING else mask
        scores = jnp.where(cast(hidden, bool), -jnp.inf, scores)
    weights = softmax(scores, -1)
    mixed = cast(_sum_over_keys(ctx, weights, value), value.dtype).swapaxes(1, 2)
    output = linear(mixed.reshape(*mixed.shape[:2], width), out_weight, out_bias)
    if not need_weights:
        return output, None
    return output, weights.mean(1) if average_weights else weights


@lowering("_transformer_encoder_layer_fwd")
def transformer_encoder_layer(
    ctx: Context,
    x: Array,
    width: int,
    heads: int,
    qkv_weight: Array,
    qkv_bias: Array,
    out_weight: Array,
    out_bias: Array,
    use_gelu: bool,
    norm_first: bool,
    eps: Array,
    norm_weight1: Array,
    norm_bias1: Array,
    norm_weight2: Array,
    norm_bias2: Array,
    weight1: Array,
    bias1: Array,
    weight2: Array,
    bias2: Array,
    mask: Array | None,
    mask_type: int | None,
) -> Array:
    def attend(x: Array) -> Array:
        projections = (qkv_weight, qkv_bias, out_weight, out_bias)
        return multi_head_attention(ctx, x, x, x, width, heads, *projections, mask, mask_type=mask_type)[0]

    def feed_forward(x: Array) -> Array:
        hidden = widen(linear(x, weight1, bias1))
        hidden = jax.nn.gelu(hidden, approximate=False) if use_gelu else relu(hidden)
        return linear(cast(hidden, x.dtype), weight2, bias2)

    for block, weight, bias in ((attend, norm_weight1, norm_bias1), (feed_forward, norm_weight2, norm_bias2)):
        x = x + block(layer_norm(x, weight, bias, eps)) if norm_first else layer_norm(x + block(x), weight, bias, eps)
    return x
