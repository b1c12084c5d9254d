"""Fused attention, which hides the padded keys behind its mask."""

import math
from typing import Any

import torch

from lazyxla._frontend.sizes import padded, shapes
from lazyxla._frontend.sizes.expr import Expr
from lazyxla._frontend.sizes.padded import Padded
from lazyxla._frontend.sizes.registry import Call, rule

_ROWS = 2


def _operands(call: Call) -> dict[str, Any]:
    query, key = call["query"], call["key"]
    scores = (*query.shape[:3], key.shape[_ROWS])
    mask = call["attn_mask"] and shapes.aligned_with(call["attn_mask"], scores).masked(0)
    if isinstance(scores[3], Expr):
        zeros = padded.read(torch.zeros((1, key.layout.shape[_ROWS]), dtype=query.dtype, device="xla"))
        hidden = zeros.resized((1, scores[3])).masked(-math.inf).data
        mask = hidden if mask is None else mask.data + hidden
    return {"key": key.masked(0, [_ROWS]), "value": call["value"].masked(0, [_ROWS]), "attn_mask": mask}


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(call: Call) -> tuple[Padded, Padded]:
    output, logsumexp = call.run(**_operands(call))
    return padded.of_buffer(output, call["query"].shape), padded.of_buffer(logsumexp, call["query"].shape[:3])


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: Call) -> tuple[Padded, ...]:
    shapes.unify_shapes(call["query"].shape, call["grad_out"].shape)
    call["grad_out"] = call["grad_out"].resized(call["query"].shape)
    queries = {name: call[name].masked(0, [_ROWS]) for name in ("grad_out", "query", "out", "logsumexp")}
    grads = call.run(**_operands(call), **queries)
    return tuple(padded.of_buffer(grad, call[name].shape) for grad, name in zip(grads, ("query", "key", "value")))
