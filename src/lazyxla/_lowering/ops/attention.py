"""Scaled dot-product attention, and the fused ops that transformer modules call in evaluation mode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms import bitstream
from lazyxla._lowering.algorithms.attention import choice, tiles
from lazyxla._lowering.algorithms.attention.problem import Afterwards, Dropout, Operands, Options
from lazyxla._lowering.algorithms.normalizing import layer_norm, softmax
from lazyxla._lowering.algorithms.products import linear
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.ops.activations import relu
from lazyxla._lowering.registry import lowering

#: The `mask_type` of a [batch, key] mask. The other types broadcast against the scores as they are.
_KEY_PADDING = 1


class RealScores(NamedTuple):
    """What the lowering of a padded call must know."""

    shape: Sequence[int | Array]
    #: A row of the scores, or None if no query could see a padded key.
    is_real_key: Array | None


def _operands(
    query: Array, key: Array, value: Array, mask: Array | None, real: RealScores | None, *segments: Array | None
) -> Operands:
    mask = None if mask is None else mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    operands = Operands(query, key, value, mask, *segments)
    return operands if real is None or real.is_real_key is None else operands.hiding_keys(real.is_real_key)


@lowering("_scaled_dot_product_flash_attention_for_cpu", static=("dropout_p",))
def fused_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    mask: Array | None,
    scale: Array | None,
    real: RealScores | None = None,
) -> tuple[Array, Array]:
    output, logsumexp = choice.forward(ctx, _operands(query, key, value, mask, real), Options(is_causal, scale))
    return output, logsumexp[..., 0]


@lowering("_scaled_dot_product_flash_attention_for_cpu_backward", static=("dropout_p",))
def fused_attention_backward(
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
    real: RealScores | None = None,
) -> tuple[Array, ...]:
    after = Afterwards(grad, output, logsumexp[..., None])
    return choice.backward(ctx, _operands(query, key, value, mask, real), Options(is_causal, scale), after)[:3]


@lowering("lazyxla::draw_seed", random=True, like=("self",), traced_shapes=True)
def draw_seed(ctx: Context, like: jax.ShapeDtypeStruct) -> Array:
    """The seed that a random op would get at this point, for both passes of attention."""
    return cast(ctx.seed.value, jnp.int64)


def _problem(
    ctx: Context,
    real: RealScores | None,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    query_segments: Array | None,
    key_segments: Array | None,
    seed: Array | None,
    dropout_p: Array | None,
    is_causal: bool,
    scale: Array | None,
    has_rows_first: bool,
) -> tuple[Operands, Options]:
    """From the arguments of `lazyxla::attention`."""
    operands, dropout = _operands(query, key, value, attn_mask, real, query_segments, key_segments), None
    if seed is not None and dropout_p is not None:
        real_shape = real.shape if real else operands.scores_shape
        operands = operands._replace(row_numbers=bitstream.row_numbers(operands.scores_shape, real_shape))
        dropout = Dropout(dropout_p, bitstream.seed_for(ctx.platform, seed), real_shape[-1])
    return operands, Options(is_causal, scale, dropout, has_rows_first)


@lowering("lazyxla::attention", traced_shapes=True)
def attention(ctx: Context, *arguments: Any, real: RealScores | None = None) -> tuple[Array, Array]:
    operands, options = _problem(ctx, real, *arguments)
    output, logsumexp = choice.forward(ctx, operands, options)
    return cast(output, operands.query.dtype), logsumexp[..., 0]


@lowering("lazyxla::attention_backward", traced_shapes=True)
def attention_backward(
    ctx: Context,
    grad: Array,
    output: Array,
    logsumexp: Array,
    wants_mask: bool,
    *arguments: Any,
    real: RealScores | None = None,
) -> tuple[Array | None, ...]:
    operands, options = _problem(ctx, real, *arguments)
    after = Afterwards(grad, output, logsumexp[..., None])
    gradients = choice.backward(ctx, operands, options, after, wants_mask, renormalizes=True)
    return tuple(None if x is None or like is None else cast(x, like.dtype) for x, like in zip(gradients, operands))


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
    is_visible = None
    if mask is not None:
        is_visible = ~cast(mask[:, None, None] if mask.ndim == 2 and mask_type == _KEY_PADDING else mask, bool)
    if need_weights or ctx.platform == "cpu":
        scores = tiles.scores_of(ctx, Operands(query, key, value), Options())
        weights = softmax(scores if is_visible is None else jnp.where(is_visible, scores, -jnp.inf), -1)
        mixed = tiles.sum_over_keys(ctx, weights, value)
    else:
        mixed = choice.forward(ctx, _operands(query, key, value, is_visible, None), Options()).output
        # This op's softmax, unlike that of attention, gives NaN for a query that sees no key.
        mixed = mixed if is_visible is None else jnp.where(is_visible.any(-1, keepdims=True), mixed, jnp.nan)
    mixed = cast(mixed, value.dtype).swapaxes(1, 2)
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
