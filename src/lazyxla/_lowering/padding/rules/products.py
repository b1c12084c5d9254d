"""Products, which zero the padding of both operands along what they sum, since NaN times zero is NaN."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, line, real, require_fixed

#: For each family, the axes that it sums of each of its two factors.
_SUMMED = {
    ("mm", "addmm", "bmm", "baddbmm", "_int_mm", "_addmm_activation"): ([-1], [-2]),
    ("addbmm",): ([0, 2], [0, 1]),
    ("mv", "addmv", "dot", "vdot"): ([-1], [0]),
    ("addr",): ([], []),
}
#: The axis of attention's operands that has a row for each query or key.
_ROWS = 2
#: The `mask_type` of a [batch, key] mask, and that of one which broadcasts against the scores.
_KEY_PADDING, _GENERAL = 1, 2


def _product(left: list[int], right: list[int]) -> Callable[[PaddedCall], Array]:
    def rule(call: PaddedCall) -> Array:
        first = int(call.name.lstrip("_").startswith(("add", "badd")))
        call.args[first : first + 2] = call.args[first].masked(0, left), call.args[first + 1].masked(0, right)
        return call.run()

    return rule


for _names, _axes in _SUMMED.items():
    padding_rule(*_names)(_product(*_axes))


@padding_rule("linear")
def linear(call: PaddedCall) -> Array:
    return call.with_each(lambda x: x.masked(0, [-1]), "input", "weight").run()


@padding_rule("linear_backward", "_trilinear", "_weight_norm_interface", "_weight_norm_interface_backward")
def on_zeroed_padding(call: PaddedCall) -> Any:
    return call.with_each(lambda x: x.masked(0)).run()


@padding_rule("_euclidean_dist", "_cdist_forward")
def distances(call: PaddedCall) -> Array:
    if call.get("p") == 2 and not call["compute_mode"]:
        # PyTorch takes `_euclidean_dist` for many rows, so there are few, whatever their bound.
        call = call.with_args(compute_mode=2)
    return call.with_each(lambda x: x.masked(0, [-1])).run()


@padding_rule("_cdist_backward")
def distances_backward(call: PaddedCall) -> Array:
    require_fixed(*call["x1"].shape[:-2], *call["x2"].shape[:-2])
    return on_zeroed_padding(call)


def _is_real_key(key: Padded, axis: int) -> Array:
    """In the shape of the scores of one query."""
    return line(key.array.shape[axis], -1, 4) < real(key.shape[axis])


def _without_padded_keys(call: PaddedCall) -> PaddedCall:
    query, key, mask = call["query"], call["key"], call["attn_mask"]
    require_fixed(query.shape[1], key.shape[1], query.shape[3])
    if not key.dynamic_axes([_ROWS]):
        return call
    call = call.with_each(lambda x: x.masked(0, [_ROWS]), "key", "value")
    if call["is_causal"] and mask is None and query.shape[_ROWS] == key.shape[_ROWS]:
        return call  # No real query sees that far.
    given = jnp.zeros((), query.dtype) if mask is None else mask.array
    return call.with_args(attn_mask=jnp.where(_is_real_key(key, _ROWS), given, -math.inf))


@padding_rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(call: PaddedCall) -> Any:
    return _without_padded_keys(call).run()


@padding_rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: PaddedCall) -> Any:
    call = call.with_each(lambda x: x.masked(0, [_ROWS]), "grad_out", "query", "out", "logsumexp")
    return _without_padded_keys(call.with_each(lambda mask: mask.masked(-math.inf), "attn_mask")).run()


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
    return call.with_each(lambda x: x.masked(0, [1]), "src", "key", "value").run(mask=hidden, mask_type=_GENERAL)
