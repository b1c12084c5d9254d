"""Connectionist temporal classification. Lengths are arrays, so new lengths need no new program."""

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import lowering


def _states(targets: Array, lengths: Array, blank: int, steps: int) -> Array:
    """The class of each state of each sample: its labels with a blank before, between and after them."""
    # No path through more labels than there are steps exists, so the rest of them need no states.
    position = jnp.arange(min(targets.shape[-1], steps))
    if targets.ndim == 1:
        targets = jnp.append(targets, blank).take((jnp.cumsum(lengths) - lengths)[:, None] + position, mode="clip")
    labels = jnp.where(position < lengths[:, None], cast(targets[:, : len(position)], jnp.int64), blank)
    return lax.pad(labels, jnp.int64(blank), [(0, 0, 0), (1, int(len(position) > 0), 1)])


def _emissions(log_probs: Array, states: Array, lengths: Array) -> Array:
    """The log probability of each state at each step."""
    emitted = jnp.take_along_axis(log_probs, states[None], 2, mode="clip")
    return jnp.where(jnp.arange(states.shape[1]) <= 2 * lengths[:, None], emitted, -jnp.inf)


def _shifted(x: Array, by: int, fill: float) -> Array:
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (by, -by, 0)])


def _paths(emissions: Array, states: Array, input_lengths: Array, start: Array, reverse: bool) -> tuple[Array, Array]:
    """The log probability of all paths from state `start` to each state: in the end, and after each step."""
    direction = -1 if reverse else 1
    may_skip = states != _shifted(states, 2 * direction, -1)

    def step(paths: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        time, emitted = inputs
        advanced = _shifted(paths, direction, -jnp.inf)
        skipped = jnp.where(may_skip, _shifted(paths, 2 * direction, -jnp.inf), -jnp.inf)
        extended = jnp.logaddexp(jnp.logaddexp(paths, advanced), skipped) + emitted
        paths = jnp.where(time < input_lengths[:, None], extended, paths)
        return paths, paths

    initial = cast(jnp.where(jnp.arange(states.shape[1]) == start[:, None], 0, -jnp.inf), emissions.dtype)
    return lax.scan(step, initial, (jnp.arange(emissions.shape[0]), emissions), reverse=reverse)


def _check_range(ctx: Context, name: str, values: Array, most: int | Array) -> None:
    message = f"ctc_loss: expected {name} between 0 and {{size}}, but got {{value}}"
    ctx.check((values < 0) | (values > most), values, RuntimeError, message, most)


@lowering("_ctc_loss.Tensor", traced_shapes=True)
def ctc_loss(
    ctx: Context,
    log_probs: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    blank: int,
    *_: object,
    real_sizes: tuple[int | Array, int | Array, int | Array] | None = None,
) -> tuple[Array, Array]:
    """`real_sizes` has the numbers of steps and of classes and the last size of `targets`, if those are padded."""
    steps = log_probs.shape[0]
    states = _states(targets, target_lengths, blank, steps)
    real_steps, classes, labels = real_sizes or (steps, log_probs.shape[2], targets.shape[-1])
    _check_range(ctx, "input_lengths", input_lengths, real_steps)
    _check_range(ctx, "target_lengths", target_lengths, labels)
    _check_range(ctx, "targets", states, classes - 1)
    if targets.ndim == 1:
        message = "ctc_loss: target_lengths add up to {value}, but there are {size} targets"
        ctx.check(target_lengths.sum() != labels, target_lengths.sum(), RuntimeError, message, labels)
    emissions = _emissions(log_probs, states, target_lengths)
    final, alpha = _paths(emissions, states, input_lengths, jnp.zeros_like(target_lengths), reverse=False)

    def ending_in(state: Array) -> Array:
        return jnp.where(jnp.arange(states.shape[1]) == state[:, None], final, 0).sum(1)

    last = 2 * target_lengths
    likelihood = jnp.logaddexp(ending_in(last), jnp.where(last > 0, ending_in(last - 1), -jnp.inf))
    return jnp.where(last < states.shape[1], -likelihood, jnp.inf), alpha.swapaxes(0, 1)


@lowering("_ctc_loss_backward.Tensor", traced_shapes=True)
def ctc_loss_backward(
    ctx: Context,
    grad: Array,
    log_probs: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    losses: Array,
    alpha: Array,
    blank: int,
    zero_infinity: bool,
) -> Array:
    steps, batch, _ = log_probs.shape
    states = _states(targets, target_lengths, blank, steps)
    emissions = _emissions(log_probs, states, target_lengths)
    _, beta = _paths(emissions, states, input_lengths, 2 * target_lengths, reverse=True)
    # Both alpha and beta include the state's own emission.
    through = jnp.exp(alpha.swapaxes(0, 1) + beta - emissions + losses[:, None])
    through = jnp.where(emissions == -jnp.inf, 0, through)
    occupancy = jnp.zeros_like(log_probs).at[:, jnp.arange(batch)[:, None], states].add(through)
    impossible = (losses == jnp.inf)[:, None]
    slopes = jnp.where(impossible | (log_probs == -jnp.inf), jnp.nan, jnp.exp(log_probs) - occupancy) * grad[:, None]
    counted = jnp.arange(steps)[:, None, None] < input_lengths[:, None]
    return jnp.where(counted & ~impossible if zero_infinity else counted, slopes, 0)
