"""Fused optimizer steps, and the loss scaling that goes with them."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.fusion import not_repeated
from lazyxla._lowering.registry import lowering

Tensors = list[Array]
Written = tuple[Tensors | None, ...]
#: `commit(old, new)` is `new`, unless the step is skipped.
Commit = Callable[[Array, Array], Array]
#: Takes a moving average and the gradient, and gives the next average.
Average = Callable[[Array, Array], Array]


def double(x: Array) -> Array:
    """A hyperparameter, which may be a tensor of one element, in the CPU's double precision."""
    return cast(x, jnp.float64).reshape(())


def with_weight_decay(grad: Array, param: Array, weight_decay: Array) -> Array:
    return jnp.where(weight_decay == 0, grad, grad + cast(weight_decay, param.dtype) * param)


def fused_step(
    ctx: Context,
    update: Callable[..., Sequence[Array]],
    params: Tensors,
    grads: Tensors,
    states: list[Tensors],
    steps: Sequence[Array | None],
    maximize: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> Written:
    """The new parameters, gradients and states, given `update(step, commit, param, grad, *state) -> (param, *state)`.

    A step is skipped after a failed check or an overflow. `update` must compute the parameter from the committed state,
    or XLA computes the state a second time, from a copy of the old state.
    """
    is_skipped = ctx.stop
    if found_inf is not None:
        is_skipped = (double(found_inf) == 1) | (False if is_skipped is None else is_skipped)

    # With `jit`, parameters of the same shape are traced once, and share their compiled kernels.
    @jax.jit
    def advance(step: Array | None, *old: Array) -> Tensors:
        def commit(before: Array, after: Array) -> Array:
            return after if is_skipped is None else lax.select(is_skipped, before, after)

        param, grad, *state = map(widen, old)
        if grad_scale is not None:
            grad = commit(grad, grad / cast(double(grad_scale), grad.dtype))
        new_param, *state = update(step, commit, param, -grad if maximize else grad, *state)
        return [commit(param, new_param), grad, *state]

    rows = map(advance, steps, params, grads, *states)
    new_params, new_grads, *new_states = map(list, zip(*rows))
    return new_params, None if grad_scale is None else new_grads, *new_states


def _moving_averages(ctx: Context, beta1: Array, beta2: Array) -> tuple[Average, Average]:
    """Adam's two averages: that of the gradient, and that of its square."""

    def average(beta: Array, rate: Array, is_squared: Array | int, old: Array, grad: Array) -> Array:
        beta, rate = cast(beta, old.dtype), cast(rate, old.dtype)
        return jnp.where(is_squared != 0, beta * old + rate * grad * grad, old + rate * (grad - old))

    rows = (beta1, 1 - beta1, 0), (beta2, 1 - beta2, 1)
    if ctx.platform != "cpu":
        return partial(average, *rows[0]), partial(average, *rows[1])
    # With its row in memory, each average is the same kernel, which XLA:CPU then compiles once for each shape.
    first, second = (not_repeated(jnp.array(row, jnp.float64)) for row in rows)
    return partial(average, *first), partial(average, *second)


def adam(
    decoupled: bool,
    ctx: Context,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    lr: Array,
    beta1: Array,
    beta2: Array,
    weight_decay: Array,
    eps: Array,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> Written:
    lr = double(lr)
    kept = 1 - lr * weight_decay
    next_mean, next_square = _moving_averages(ctx, beta1, beta2)

    def update(step: Array, commit: Commit, param: Array, grad: Array, *state: Array) -> Sequence[Array]:
        mean, square, *peak = state
        narrow = partial(cast, dtype=param.dtype)
        step_size, correction = lr / (1 - beta1 ** double(step)), lax.rsqrt(1 - beta2 ** double(step))
        if decoupled:
            param = param * narrow(kept)
        else:
            grad = with_weight_decay(grad, param, weight_decay)
        mean, square = commit(mean, next_mean(mean, grad)), commit(square, next_square(square, grad))
        peak = [commit(previous, jnp.maximum(previous, square)) for previous in peak]
        spread = jnp.sqrt(peak[0] if amsgrad else square) * narrow(correction) + narrow(eps)
        return param - narrow(step_size) * mean / spread, mean, square, *peak

    states = [means, squares, peaks] if amsgrad else [means, squares]
    written = fused_step(ctx, update, params, grads, states, steps, maximize, grad_scale, found_inf)
    return written if amsgrad else (*written, None)


lowering("_fused_adam_", "_fused_adam_.tensor_lr", skips_itself=True)(partial(adam, False))
lowering("_fused_adamw_", "_fused_adamw_.tensor_lr", skips_itself=True)(partial(adam, True))


@lowering("_fused_sgd_", "_fused_sgd_.tensor_lr", skips_itself=True)
def sgd(
    ctx: Context,
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    weight_decay: Array,
    momentum: Array,
    lr: Array,
    dampening: Array,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> Written:
    def update(step: None, commit: Commit, param: Array, grad: Array, velocity: Array | None = None) -> Sequence[Array]:
        narrow = partial(cast, dtype=param.dtype)
        grad = with_weight_decay(grad, param, weight_decay)
        if velocity is None:
            return (param - narrow(double(lr)) * grad,)
        faster = grad if is_first_step else narrow(momentum) * velocity + narrow(1 - dampening) * grad
        velocity = commit(velocity, faster)
        direction = grad + narrow(momentum) * velocity if nesterov else velocity
        return param - narrow(double(lr)) * direction, velocity

    states = [velocities] if velocities else []
    written = fused_step(ctx, update, params, grads, states, [None] * len(params), maximize, grad_scale, found_inf)
    return written if velocities else (*written, None)


def adagrad(
    unchanged: tuple[None, ...],
    ctx: Context,
    params: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    lr: Array,
    lr_decay: Array,
    weight_decay: Array,
    eps: Array,
    maximize: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> Written:
    def update(step: Array, commit: Commit, param: Array, grad: Array, total: Array) -> Sequence[Array]:
        narrow = partial(cast, dtype=param.dtype)
        step_size = double(lr) / (1 + (double(step) - 1) * lr_decay)
        grad = with_weight_decay(grad, param, weight_decay)
        total = commit(total, total + grad * grad)
        return param - narrow(step_size) * grad / (jnp.sqrt(total) + narrow(eps)), total

    return *fused_step(ctx, update, params, grads, [sums], steps, maximize, grad_scale, found_inf), *unchanged


# One schema marks the step counts as written, though neither kernel writes them.
lowering("_fused_adagrad_", skips_itself=True)(partial(adagrad, (None,)))
lowering("_fused_adagrad_.tensor_lr", skips_itself=True)(partial(adagrad, ()))


@lowering("_amp_foreach_non_finite_check_and_unscale_")
def unscale(ctx: Context, grads: Tensors, found_inf: Array, inverse_scale: Array) -> tuple[Tensors, Array]:
    for grad in grads:
        found_inf = jnp.where(jnp.isfinite(grad).all(), found_inf, 1)
    return [grad * cast(double(inverse_scale), grad.dtype) for grad in map(widen, grads)], found_inf


@lowering("_amp_update_scale_")
def update_scale(
    ctx: Context, scale: Array, streak: Array, found_inf: Array, growth: Array, backoff: Array, interval: int
) -> tuple[Array, Array]:
    overflowed, due = double(found_inf) != 0, double(streak) + 1 == interval
    grown, shrunk = (cast(double(scale) * factor, scale.dtype) for factor in (growth, backoff))
    scale = jnp.where(overflowed, shrunk, jnp.where(due & jnp.isfinite(grown), grown, scale))
    return scale, jnp.where(overflowed | due, 0, streak + 1)
