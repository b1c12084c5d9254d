"""Fused attention, which hides the padded keys behind its mask."""

import math

import torch

from lazyxla._frontend.sizes import padded
from lazyxla._frontend.sizes.expr import Expr
from lazyxla._frontend.sizes.padded import Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import buffer_rule
from lazyxla._frontend.sizes.shape_checks import aligned_with, unify_shapes

_ROWS = 2


def _operands(call: PaddedCall) -> dict[str, object]:
    query, key = call["query"], call["key"]
    scores = (*query.shape[:3], key.shape[_ROWS])
    given = None if call["attn_mask"] is None else aligned_with(call["attn_mask"], scores).masked(0)
    mask: Result = given
    if isinstance(scores[3], Expr):
        zeros = padded.read(torch.zeros((1, key.layout.shape[_ROWS]), dtype=query.dtype, device="xla"))
        hidden = zeros.resized((1, scores[3])).masked(-math.inf).to_buffer()
        mask = hidden if given is None else given.to_buffer() + hidden
    return {"key": key.masked(0, [_ROWS]), "value": call["value"].masked(0, [_ROWS]), "attn_mask": mask}


@buffer_rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(call: PaddedCall) -> tuple[Padded, Padded]:
    output, logsumexp = call.run(**_operands(call))
    return padded.from_buffer(output, call["query"].shape), padded.from_buffer(logsumexp, call["query"].shape[:3])


@buffer_rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: PaddedCall) -> tuple[Padded, ...]:
    unify_shapes(call["query"].shape, call["grad_out"].shape)
    call["grad_out"] = call["grad_out"].resized(call["query"].shape)
    queries = {name: call[name].masked(0, [_ROWS]) for name in ("grad_out", "query", "out", "logsumexp")}
    grads = call.run(**_operands(call), **queries)
    return tuple(padded.from_buffer(grad, call[name].shape) for grad, name in zip(grads, ("query", "key", "value")))
