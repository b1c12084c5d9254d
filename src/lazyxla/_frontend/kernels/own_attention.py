"""Attention as one op with one gradient op, in linear memory, for any dropout, mask and segments."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._frontend.wrappers import gradients_through, is_plain

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? query_segments, Tensor? key_segments,"
    " Tensor? seed, float? dropout_p, bool is_causal, float? scale, bool has_rows_first"
)


def define_ops(library: torch.library.Library) -> None:
    """Defines the fused ops, which have lowerings and no kernel on the CPU."""
    library.define("draw_seed(Tensor self) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
    library.define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)")
    library.define(
        f"attention_backward(Tensor grad_out, Tensor out, Tensor logsumexp, bool wants_mask, {_ARGUMENTS})"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    # For `torch.compile`.
    library.impl("draw_seed", lambda like: like.new_empty((), dtype=torch.int64), "Meta")
    library.impl("attention", _empty_results, "Meta")
    library.impl("attention_backward", _empty_gradients, "Meta")


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows, wide = query.shape[:3], torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*rows, value.shape[3]), query.new_empty(rows, dtype=wide)


def _empty_gradients(grad: Tensor, out: Tensor, logsumexp: Tensor, wants_mask: bool, *args: Any) -> tuple[Any, ...]:
    query, key, value, mask = (x if x is None else x.new_empty(x.shape) for x in args[:4])
    return query, key, value, mask if wants_mask else None


def can_take(*tensors: Tensor | None) -> bool:
    """False under `torch.func`, forward-mode differentiation and an export, which know only PyTorch's own ops."""
    return all(x is None or is_plain(x) or _torch_private.is_traced_by_dynamo(x) for x in tensors)


def is_same(a: int | torch.SymInt, b: int | torch.SymInt) -> bool:
    """Equal without a read, if the sizes are dynamic."""
    answer = a == b
    return answer if isinstance(answer, bool) else answer.node.statically_known_true("", 0)


def unless_default(scale: float | None, query: Tensor) -> float | None:
    """Libraries spell out the default scale. A kernel compiles that one in, where any other costs a pass."""
    return None if isinstance(scale, float) and math.isclose(scale, query.shape[3] ** -0.5, rel_tol=1e-15) else scale


class Call(NamedTuple):
    """The arguments that have no gradient, in the op's order."""

    query_segments: Tensor | None
    key_segments: Tensor | None
    seed: Tensor | None
    dropout_p: float | None
    is_causal: bool
    scale: float | None
    has_rows_first: bool

    def unfused(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """The same in PyTorch's own ops. Dropout draws from the generator."""
        dtype, group = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
        keys, values = (x.to(dtype).repeat_interleave(group, 1) for x in (key, value))
        scores = query.to(dtype) @ keys.mT * (query.shape[3] ** -0.5 if self.scale is None else self.scale)
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if self.is_causal:
            scores = scores.where(scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf)
        if self.query_segments is not None and self.key_segments is not None:
            scores = scores.where(self.query_segments == self.key_segments, -math.inf)
        weights = F.dropout(torch.ops.aten._safe_softmax(scores, -1), self.dropout_p or 0.0)
        result: Tensor = (weights @ values).to(query.dtype)
        return result


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, is_fused: bool, *operands: Any) -> Tensor:
        query = operands[0]
        if call.dropout_p:
            ctx.random_state = engine.random.state
            call = call._replace(seed=torch.ops.lazyxla.draw_seed(query.new_empty(())))
        output: Tensor
        output, logsumexp = torch.ops.lazyxla.attention(*operands, *call)
        if is_fused:
            output = torch.empty_like(query).copy_(output)
        ctx.call, ctx.is_fused = call, is_fused
        ctx.save_for_backward(output, logsumexp, *operands)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, logsumexp, *operands = ctx.saved_tensors
        if torch.is_grad_enabled() or not can_take(grad):
            return None, None, *_differentiable_gradients(ctx, grad, operands)
        wants_mask = ctx.needs_input_grad[-1]
        *found, of_mask = torch.ops.lazyxla.attention_backward(
            grad, output, logsumexp, wants_mask, *operands, *ctx.call
        )
        return None, None, *(map(_with_rows_first, found) if ctx.is_fused else found), of_mask


def _with_rows_first(x: Tensor) -> Tensor:
    """As the CPU's fused kernel stores a gradient. Unlike a transposed view, this moves nothing on the device."""
    _, heads, rows, features = x.shape
    return x.new_empty_strided(x.shape, (rows * heads * features, features, heads * features, 1)).copy_(x)


def _differentiable_gradients(ctx: Any, grad: Tensor, operands: list[Any]) -> list[Tensor | None]:
    """For a gradient that will be differentiated or transformed. The generator goes back, to drop the same weights."""
    state = engine.random.state
    engine.random.state = getattr(ctx, "random_state", state)
    try:
        return gradients_through(lambda xs: [ctx.call.unfused(*xs)], operands, ctx.needs_input_grad[2:], [grad])
    finally:
        engine.random.state = state


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    *,
    segments: tuple[Tensor, Tensor] | None = None,
    is_fused: bool = False,
) -> Tensor:
    """The operands must be valid, and have four dimensions. `is_fused` asks for the strides of the CPU's fused kernel.

    `segments` are int32 in the shapes `[batch, 1, queries, 1]` and `[batch, 1, 1, keys]`.
    """
    if mask is not None and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    of_queries, of_keys = segments or (None, None)
    has_rows_first = is_same(query.stride(1), query.shape[3])
    call = Call(of_queries, of_keys, None, dropout_p or None, is_causal, unless_default(scale, query), has_rows_first)
    if not can_take(query, key, value, mask):
        return call.unfused(query, key, value, mask)
    result: Tensor = _Attention.apply(call, is_fused, query, key, value, mask)  # type: ignore[no-untyped-call]
    return result
