"""Scaled dot-product attention, and the fused ops that transformer modules call in evaluation mode."""

import jax
import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath, widen
from lazyxla._lowering.ops.matmul import contract, linear, product, row_major
from lazyxla._lowering.ops.norms import layer_norm
from lazyxla._lowering.ops.softmax import safe_softmax_terms, softmax
from lazyxla._lowering.registry import lowering

# The `mask_type` of a [batch, key] mask. The other types broadcast against the scores as they are.
_KEY_PADDING = 1


def _scale(query: Array, scale: Array | None) -> Array:
    return cast(query.shape[-1] ** -0.5 if scale is None else scale, opmath(query.dtype))


def _by_key_head(x: Array, key: Array) -> Array:
    """Stacks the rows of the query heads that share a key head, so that keys and values need no repeating."""
    return x.reshape(*key.shape[:2], -1, x.shape[-1])


def _match(query: Array, key: Array) -> Array:
    """The dot product of each query's row with each key's."""
    return contract("bhqe,bhke->bhqk", _by_key_head(query, key), key).reshape(*query.shape[:3], -1)


def _scores(query: Array, key: Array, is_causal: bool, mask: Array | None, scale: Array | None) -> Array:
    scale = _scale(query, scale)
    # There are usually fewer queries to scale than scores, but a narrow float would be rounded again.
    scores = _match(query * scale, key) if scale.dtype == query.dtype else _match(query, key) * scale
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[2], key.shape[2], dtype=bool), scores, -jnp.inf)
    return scores if mask is None else scores + cast(mask, scores.dtype)


def _mix(weights: Array, rows: Array) -> Array:
    """For each query, the weighted sum of the keys' rows."""
    mixed = contract("bhqk,bhke->bhqe", _by_key_head(cast(weights, rows.dtype), rows), rows)
    return mixed.reshape(*weights.shape[:3], -1)


def _mix_transposed(ctx: Context, weights: Array, rows: Array, key: Array) -> Array:
    """For each key, the weighted sum of the queries' rows."""
    # Transposing the rows and the result moves less than transposing the weights.
    columns = row_major(ctx, _by_key_head(rows, key).mT)
    return row_major(ctx, product(columns, _by_key_head(cast(weights, rows.dtype), key))).mT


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
) -> tuple[Array, Array]:
    weights, total, logsumexp = safe_softmax_terms(_scores(query, key, is_causal, mask, scale), -1)
    return _mix(weights, value) / total, logsumexp.squeeze(-1)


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
) -> tuple[Array, Array, Array]:
    weights = jnp.exp(_scores(query, key, is_causal, mask, scale) - logsumexp[..., None])
    expected = (widen(grad) * widen(output)).sum(-1, keepdims=True)
    grad_scores = weights * (_match(grad, value) - expected)
    grad_query, grad_key = _mix(grad_scores, key), _mix_transposed(ctx, grad_scores, query, key)
    scale = _scale(query, scale)
    return grad_query * scale, grad_key * scale, _mix_transposed(ctx, weights, grad, key)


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
    scores = _scores(query, key, False, None, None)
    if mask is not None:
        hidden = mask[:, None, None] if mask.ndim == 2 and mask_type == _KEY_PADDING else mask
        scores = jnp.where(cast(hidden, bool), -jnp.inf, scores)
    weights = softmax(scores, -1)
    mixed = cast(_mix(weights, value), value.dtype).swapaxes(1, 2)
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
        hidden = jax.nn.gelu(hidden, approximate=False) if use_gelu else jnp.maximum(hidden, 0)
        return linear(cast(hidden, x.dtype), weight2, bias2)

    for block, weight, bias in ((attend, norm_weight1, norm_bias1), (feed_forward, norm_weight2, norm_bias2)):
        x = x + block(layer_norm(x, weight, bias, eps)) if norm_first else layer_norm(x + block(x), weight, bias, eps)
    return x
