"""Attention, in which no query may see a padded key, and no padded query may add to a key's gradient."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, line, real, require_fixed

#: The axes of the operands of scaled dot-product attention, after that of the batch.
_HEADS, _ROWS, _FEATURES = 1, 2, 3
#: The `mask_type` of a [batch, key] mask, and that of one which broadcasts against the scores.
_KEY_PADDING, _GENERAL = 1, 2


def _is_real_key(key: Padded, axis: int) -> Array:
    """In the shape of the scores of one query."""
    return line(key.array.shape[axis], -1, 4) < real(key.shape[axis])


def _without_padded_keys(call: PaddedCall) -> PaddedCall:
    query, key, mask = call["query"], call["key"], call["attn_mask"]
    if key.shape[_HEADS] not in (1, query.shape[_HEADS]):
        require_fixed(query.shape[_HEADS], key.shape[_HEADS])  # Their ratio says which heads share a key.
    if query.dynamic_axes([_FEATURES]) and call["scale"] is None:
        call = call.with_args(scale=cast(real(query.shape[_FEATURES]), jnp.float64) ** -0.5)
    call = call.masked(0, "query", along=[_FEATURES]).masked(0, "key", "value", along=[_ROWS, _FEATURES])
    if not key.dynamic_axes([_ROWS]):
        return call
    if call["is_causal"] and mask is None and query.shape[_ROWS] == key.shape[_ROWS]:
        return call  # No real query sees that far.
    given = jnp.zeros((), query.dtype) if mask is None else mask.array
    return call.with_args(attn_mask=jnp.where(_is_real_key(key, _ROWS), given, -math.inf))


@padding_rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(call: PaddedCall) -> Any:
    return _without_padded_keys(call).run()


@padding_rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: PaddedCall) -> Any:
    call = call.masked(0, "grad_out", "query", "out", along=[_HEADS, _ROWS, _FEATURES]).masked(0, "attn_mask")
    # This makes the weights of a padded query zero, however large the bias that it shares with the real ones.
    return _without_padded_keys(call.masked(math.inf, "logsumexp")).run()


@padding_rule("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
def attention_layer(call: PaddedCall) -> Any:
    key, mask = call["key" if "key" in call else "src"], call["mask"]
    require_fixed(key.shape[2])
    if not key.dynamic_axes([1]):
        return call.run()
    hidden = ~_is_real_key(key, 1)
    if mask is not None:
        by_key = mask.ndim == 2 and call["mask_type"] == _KEY_PADDING
        hidden |= (mask.array[:, None, None] if by_key else mask.array).astype(bool)
    return call.masked(0, "src", "key", "value", along=[1]).run(mask=hidden, mask_type=_GENERAL)
