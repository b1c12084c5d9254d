"""cuDNN's fused attention, through JAX's primitives for it."""

import math

import jax.numpy as jnp
from jax import Array

from lazyxla import _jax_private
from lazyxla._lowering.algorithms.attention.problem import (
    FEATURES,
    HEADS,
    ROWS,
    Afterwards,
    Gradients,
    Operands,
    Options,
    Outcome,
)
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast

_AMPERE, _HOPPER = (8, 0), (9, 0)
#: With fewer queries or keys, as in decoding, the scores take next to no memory.
_LEAST_LENGTH = 16
#: cuDNN takes a mask only as a bias with a row for each query. A larger copy would make the memory quadratic.
_MOST_BIAS_BYTES = 256 << 20
#: Stands for minus infinity, which would give NaN. These are JAX's values. As powers of two they scale exactly.
_HIDING = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}


def suits(ctx: Context, operands: Operands, options: Options) -> bool:
    """The limits on sizes are those that JAX's own function checks."""
    chip, query = ctx.options.chip, operands.query
    if chip is None or chip.compute_capability < _AMPERE or query.dtype.name not in _HIDING:
        return False
    (length, keys), features = operands.scores_shape[ROWS:], query.shape[FEATURES]
    bias = _bias_shape(operands)
    return (
        min(length, keys) >= _LEAST_LENGTH
        and (length == keys or not options.is_causal)
        and features == operands.value.shape[FEATURES]
        and features % 8 == 0
        and features <= (256 if chip.compute_capability == _HOPPER else 128)
        and (bias is None or (length % 2 == keys % 8 == 0 and 2 * math.prod(bias) <= _MOST_BIAS_BYTES))
    )


def _bias_shape(operands: Operands) -> tuple[int, ...] | None:
    shapes = [x.shape for x in (operands.mask, operands.query_segments, operands.key_segments) if x is not None]
    return jnp.broadcast_shapes(*shapes, operands.scores_shape[ROWS:]) if shapes else None


def _bias(operands: Operands, options: Options) -> tuple[Array | None, Array | None]:
    """The masks as one bias, and a column that says which queries see any key."""
    if (shape := _bias_shape(operands)) is None:
        return None, None
    dtype, mask, is_visible = operands.query.dtype, operands.mask, operands.in_one_segment()
    hiding = jnp.asarray(_HIDING[dtype.name], dtype)
    bias, is_visible = jnp.zeros((), dtype), jnp.asarray(True) if is_visible is None else is_visible
    if mask is not None and mask.dtype == jnp.bool_:
        is_visible &= mask
    elif mask is not None:
        # A key with the lowest finite bias still outweighs a hidden one.
        bias, is_visible = cast(jnp.maximum(mask, hiding / 2), dtype), is_visible & (mask != -jnp.inf)
    is_visible = jnp.broadcast_to(is_visible, shape)
    sees_a_key = (jnp.tril(is_visible) if options.is_causal else is_visible).any(-1, keepdims=True)
    return jnp.where(is_visible, bias, hiding), sees_a_key


def _laid_out(options: Options, *arrays: Array) -> list[Array]:
    """To the kernel's order of axes, or back. XLA cancels the move against the program's own."""
    return [x.swapaxes(HEADS, ROWS) if options.has_rows_first else x for x in arrays]


def forward(ctx: Context, operands: Operands, options: Options, scale: float) -> Outcome:
    bias, sees_a_key = _bias(operands, options)
    output, logsumexp = _jax_private.cudnn_attention(
        _laid_out(options, *operands[:3]), bias, scale, options.is_causal, options.has_rows_first
    )
    outcome = Outcome(_laid_out(options, output)[0], logsumexp[..., None])
    return outcome if sees_a_key is None else Outcome(*(jnp.where(sees_a_key, x, 0) for x in outcome))


def backward(ctx: Context, operands: Operands, options: Options, scale: float, after: Afterwards) -> Gradients:
    """A query that sees no key has a `logsumexp` of 0, so all of its weights vanish."""
    assert after.logsumexp is not None
    grad, output = _laid_out(options, after.grad, after.output)
    gradients = _jax_private.cudnn_attention(
        _laid_out(options, *operands[:3]),
        _bias(operands, options)[0],
        scale,
        options.is_causal,
        options.has_rows_first,
        backward_from=(after.logsumexp.squeeze(-1), output, grad),
    )
    return Gradients(*_laid_out(options, *gradients))
