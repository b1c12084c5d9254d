"""Fused optimizer steps, and the loss scaling that goes with them."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.registry import lowering

Tensors = list[Array]
Written = tuple[Tensors | None, ...]


def number(x: Array) -> Array:
    """A hyperparameter, which may be a tensor of one element, in the CPU's double precision."""
    return cast(x, jnp.float64).reshape(())


def step_counts(steps: Tensors) -> Array:
    """All counts in one vector, so that what follows from them takes one kernel instead of one for each parameter."""
    return cast(jnp.stack([step.reshape(()) for step in steps]), jnp.float64)


def decayed(grad: Array, param: Array, weight_decay: Array) -> Array:
    return jnp.where(weight_decay == 0, grad, grad + cast(weight_decay, param.dtype) * param)


def fused_step(
    update: Callable[..., Sequence[Array]],
    params: Tensors,
    grads: Tensors,
    states: list[Tensors],
    maximize: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> Written:
    """The new parameters, gradients and states, given `update(index, param, grad, *state) -> (param, *state)`."""
    rows = []
    for index, old in enumerate(zip(params, grads, *states)):
        param, grad, *state = map(widen, old)
        if grad_scale is not None:
            grad = grad / cast(number(grad_scale), grad.dtype)
        param, *state = update(index, param, -grad if maximize else grad, *state)
        new = [param, grad, *state]
        if found_inf is not None:
            new = [jnp.where(number(found_inf) == 1, before, after) for before, after in zip(old, new)]
        rows.append(new)
    new_params, new_grads, *new_states = map(list, zip(*rows))
    return new_params, None if grad_scale is None else new_grads, *new_states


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
    lr, counts = number(lr), step_counts(steps)
    step_sizes = lr / (1 - beta1**counts)
    corrections = 1 / jnp.sqrt(1 - beta2**counts)

    def update(index: int, param: Array, grad: Array, mean: Array, square: Array, *peak: Array) -> Sequence[Array]:
        narrow = partial(cast, dtype=param.dtype)
        if decoupled:
            param = param * narrow(1 - lr * weight_decay)
        else:
            grad = decayed(grad, param, weight_decay)
        mean = mean + narrow(1 - beta1) * (grad - mean)
        square = narrow(beta2) * square + narrow(1 - beta2) * grad * grad
        peak = tuple(jnp.maximum(previous, square) for previous in peak)
        spread = jnp.sqrt(peak[0] if amsgrad else square) * narrow(corrections[index]) + narrow(eps)
        return param - narrow(step_sizes[index]) * mean / spread, mean, square, *peak

    states = [means, squares, peaks] if amsgrad else [means, squares]
    written = fused_step(update, params, grads, states, maximize, grad_scale, found_inf)
    return written if amsgrad else (*written, None)


lowering("_fused_adam_", "_fused_adam_.tensor_lr")(partial(adam, False))
lowering("_fused_adamw_", "_fused_adamw_.tensor_lr")(partial(adam, True))


@lowering("_fused_sgd_", "_fused_sgd_.tensor_lr")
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
    def update(index: int, param: Array, grad: Array, velocity: Array | None = None) -> Sequence[Array]:
        narrow = partial(cast, dtype=param.dtype)
        grad = decayed(grad, param, weight_decay)
        if velocity is None:
            return (param - narrow(number(lr)) * grad,)
        velocity = grad if is_first_step else narrow(momentum) * velocity + narrow(1 - dampening) * grad
        direction = grad + narrow(momentum) * velocity if nesterov else velocity
        return param - narrow(number(lr)) * direction, velocity

    written = fused_step(update, params, grads, [velocities] if velocities else [], maximize, grad_scale, found_inf)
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
    step_sizes = number(lr) / (1 + (step_counts(steps) - 1) * lr_decay)

    def update(index: int, param: Array, grad: Array, total: Array) -> Sequence[Array]:
        narrow = partial(cast, dtype=param.dtype)
        grad = decayed(grad, param, weight_decay)
        total = total + grad * grad
        return param - narrow(step_sizes[index]) * grad / (jnp.sqrt(total) + narrow(eps)), total

    return *fused_step(update, params, grads, [sums], maximize, grad_scale, found_inf), *unchanged


# One schema marks the step counts as written, though neither kernel writes them.
lowering("_fused_adagrad_")(partial(adagrad, (None,)))
lowering("_fused_adagrad_.tensor_lr")(partial(adagrad, ()))


@lowering("_amp_foreach_non_finite_check_and_unscale_")
def unscale(ctx: Context, grads: Tensors, found_inf: Array, inverse_scale: Array) -> tuple[Tensors, Array]:
    for grad in grads:
        found_inf = jnp.where(jnp.isfinite(grad).all(), found_inf, 1)
    return [grad * cast(number(inverse_scale), grad.dtype) for grad in map(widen, grads)], found_inf


@lowering("_amp_update_scale_")
def update_scale(
    ctx: Context, scale: Array, streak: Array, found_inf: Array, growth: Array, backoff: Array, interval: int
) -> tuple[Array, Array]:
    overflowed, due = number(found_inf) != 0, number(streak) + 1 == interval
    grown, shrunk = (cast(number(scale) * factor, scale.dtype) for factor in (growth, backoff))
    scale = jnp.where(overflowed, shrunk, jnp.where(due & jnp.isfinite(grown), grown, scale))
    return scale, jnp.where(overflowed | due, 0, streak + 1)
