"""Attention, in which no query may see a padded key, and no padded query may add to a key's gradient."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.attention.problem import BATCH, FEATURES, HEADS, ROWS
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops.attention import RealScores
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, line, real, require_fixed

#: The `mask_type` of a [batch, key] mask, and that of one which broadcasts against the scores.
_KEY_PADDING, _GENERAL = 1, 2


def _is_real_key(key: Padded, axis: int) -> Array:
    """In the shape of the scores of one query."""
    places = line(key.array.shape[axis], -1, 4)
    return places < cast(real(key.shape[axis]), places.dtype)


def _run(call: PaddedCall) -> Any:
    query, key = call["query"], call["key"]
    if key.shape[HEADS] not in (1, query.shape[HEADS]):
        require_fixed(query.shape[HEADS], key.shape[HEADS])  # Their ratio says which heads share a key.
    if query.dynamic_axes([FEATURES]) and call["scale"] is None:
        call = call.with_args(scale=cast(real(query.shape[FEATURES]), jnp.float64) ** -0.5)
    call = call.masked(0, "query", along=[FEATURES]).masked(0, "key", "value", along=[ROWS, FEATURES])
    # In causal attention no real query sees a padded key, though junk in a mask would still reach its score.
    is_hidden_anyway = call["is_causal"] and call["attn_mask"] is None and query.shape[ROWS] == key.shape[ROWS]
    is_real_key = _is_real_key(key, ROWS) if key.dynamic_axes([ROWS]) and not is_hidden_anyway else None
    shape = [*map(real, query.shape[:FEATURES]), real(key.shape[ROWS])]
    return call.run_knowing(real=RealScores(shape, is_real_key))


@padding_rule("_scaled_dot_product_flash_attention_for_cpu", "lazyxla::attention")
def attention(call: PaddedCall) -> Any:
    return _run(call)


@padding_rule("_scaled_dot_product_flash_attention_for_cpu_backward", "lazyxla::attention_backward")
def attention_backward(call: PaddedCall) -> Any:
    call = call.masked(0, "grad_out", "query", "out", along=[HEADS, ROWS, FEATURES]).masked(0, "attn_mask")
    if call.get("wants_mask"):  # Its gradient may be a sum over the batch and the heads.
        call = call.masked(0, "grad_out", "query", "key", "value", "out", along=[BATCH, HEADS])
    # This makes the weights of a padded query zero, however large the bias that it shares with the real ones.
    return _run(call.masked(math.inf, "logsumexp"))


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
