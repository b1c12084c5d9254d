"""JAX's Pallas kernel of flash attention for TPUs."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from lazyxla import _jax_private
from lazyxla._lowering.algorithms.attention.problem import (
    BATCH,
    FEATURES,
    HEADS,
    HIDDEN,
    ROWS,
    Afterwards,
    Gradients,
    Operands,
    Options,
    Outcome,
)
from lazyxla._lowering.axes import pad_axis
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import widen

#: The width of a TPU's vectors. The kernel's blocks are multiples of it.
_LANES = 128
#: The kernel adds a number far below this to the score of a hidden key.
_BELOW_ANY_SCORE = -1e38


def suits(ctx: Context, operands: Operands, options: Options) -> bool:
    """The kernel's bias has the scores' own size, so the only mask that it gets is one that hides whole keys."""
    mask, features = operands.mask, operands.query.shape[FEATURES]
    return (
        ctx.options.chip is not None
        and operands.query.dtype in (jnp.float32, jnp.bfloat16)
        and min(operands.scores_shape[ROWS:]) >= _LANES
        and features == operands.value.shape[FEATURES]
        and (features <= _LANES or features == 2 * _LANES)
        and (mask is None or (mask.dtype == jnp.bool_ and mask.shape[HEADS] == mask.shape[ROWS] == 1))
    )


def _whole_blocks(x: Array, axis: int = ROWS) -> Array:
    return pad_axis(x, axis, 0, -x.shape[axis] % _LANES)


def _arguments(operands: Operands) -> tuple[list[Array], list[Array] | None, int]:
    """The query, the key and the value, the segments of the queries and of the keys, and the size of a block."""
    batch, heads, length, keys = operands.scores_shape
    if operands.mask is not None:
        operands = operands.hiding_keys(operands.mask)
    if keys % _LANES:
        operands = operands.hiding_keys(jnp.ones((), bool))
    segments = None
    if operands.query_segments is not None and operands.key_segments is not None:
        of_queries = jnp.broadcast_to(operands.query_segments[:, 0, :, 0], (batch, length))
        of_keys = jnp.broadcast_to(operands.key_segments[:, 0, 0], (batch, keys))
        segments = [
            _whole_blocks(of_queries, 1),
            jnp.pad(of_keys, [(0, 0), (0, -keys % _LANES)], constant_values=HIDDEN),
        ]
    arrays = [_whole_blocks(jnp.repeat(x, heads // x.shape[HEADS], HEADS)) for x in operands[:3]]
    # Larger blocks are faster, as long as they fit the vector memory.
    largest = 512 if operands.query.dtype == jnp.bfloat16 and operands.query.shape[FEATURES] <= _LANES else 256
    block = next(size for size in (largest, 256, _LANES) if all(x.shape[ROWS] % size == 0 for x in arrays))
    return arrays, segments, block


@contextlib.contextmanager
def _kernel_scope(ctx: Context, query: Array) -> Iterator[None]:
    """The kernel's compiler has neither 64-bit integers nor the precision "high"."""
    is_exact = query.dtype == jnp.float32 and ctx.options.precision.products in ("high", "highest")
    is_interpreted = ctx.options.chip is not None and not ctx.options.chip.is_tpu
    with (
        jax.enable_x64(False),
        jax.default_matmul_precision("highest" if is_exact else "default"),
        _jax_private.interpreting_pallas(is_interpreted),
    ):
        yield


def forward(ctx: Context, operands: Operands, options: Options, scale: float) -> Outcome:
    arrays, segments, block = _arguments(operands)
    with _kernel_scope(ctx, operands.query):
        results = _jax_private.pallas_attention(arrays, segments, scale, options.is_causal, block)
    output, total, peak = (x[:, :, : operands.query.shape[ROWS]] for x in results)
    outcome = Outcome(output, (peak + jnp.log(total))[..., None])
    return (
        outcome
        if segments is None
        else Outcome(*(jnp.where(peak[..., None] < _BELOW_ANY_SCORE, 0, x) for x in outcome))
    )


def backward(ctx: Context, operands: Operands, options: Options, scale: float, after: Afterwards) -> Gradients:
    assert after.logsumexp is not None
    arrays, segments, block = _arguments(operands)
    # The kernel takes the sum and the peak of each row apart. With the logsumexp as the peak, the sum is 1.
    peak = jnp.pad(
        after.logsumexp[..., 0], [(0, 0), (0, 0), (0, -after.grad.shape[ROWS] % _LANES)], constant_values=jnp.inf
    )
    saved = _whole_blocks(after.output), jnp.ones_like(peak), peak, _whole_blocks(after.grad)
    with _kernel_scope(ctx, operands.query):
        results = _jax_private.pallas_attention(arrays, segments, scale, options.is_causal, block, backward_from=saved)

    def like(x: Array, gradient: Array) -> Array:
        gradient = gradient[:, :, : x.shape[ROWS]]
        if gradient.shape == x.shape:
            return gradient
        return widen(gradient).reshape(x.shape[BATCH], x.shape[HEADS], -1, *x.shape[ROWS:]).sum(2)

    return Gradients(*map(like, operands[:3], results))
