"""Recurrent cells, and a layer of them as a loop in the graph."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.products import keep_transpose, linear, wide_matmul
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.registry import lowering

#: The hidden state, followed for an LSTM by the cell state.
State = list[Array]


def _lstm(input_gates: Array, hidden_gates: Array, state: State) -> State:
    admit, forget, candidate, emit = jnp.split(input_gates + hidden_gates, 4, -1)
    memory = lax.logistic(forget) * state[-1] + lax.logistic(admit) * jnp.tanh(candidate)
    return [lax.logistic(emit) * jnp.tanh(memory), memory]


def _gru(input_gates: Array, hidden_gates: Array, state: State) -> State:
    input_reset, input_update, input_candidate = jnp.split(input_gates, 3, -1)
    hidden_reset, hidden_update, hidden_candidate = jnp.split(hidden_gates, 3, -1)
    candidate = jnp.tanh(input_candidate + lax.logistic(input_reset + hidden_reset) * hidden_candidate)
    return [(state[0] - candidate) * lax.logistic(input_update + hidden_update) + candidate]


_CELLS: dict[str, Callable[[Array, Array, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda input_gates, hidden_gates, state: [jnp.tanh(input_gates + hidden_gates)],
    "rnn_relu": lambda input_gates, hidden_gates, state: [jax.nn.relu(input_gates + hidden_gates)],
}


def _biased(gates: Array, bias: Array | None) -> Array:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _cast_like(like: Array, *results: Array | None) -> tuple[Array | None, ...]:
    return tuple(None if result is None else cast(result, like.dtype) for result in results)


@lowering("_thnn_fused_lstm_cell", traced_shapes=True)
def lstm_cell(
    ctx: Context, input_gates: Array, hidden_gates: Array, memory: Array, bias1: Array | None, bias2: Array | None
) -> tuple[Array | None, ...]:
    gates = _biased(input_gates, bias1) + _biased(hidden_gates, bias2)
    return _cast_like(memory, *_lstm(gates, jnp.zeros_like(gates), [widen(memory)]), gates)


@lowering("_thnn_fused_lstm_cell_backward_impl", traced_shapes=True)
def lstm_cell_backward(
    ctx: Context,
    grad_hidden: Array | None,
    grad_memory: Array | None,
    memory: Array,
    new_memory: Array,
    gates: Array,
    has_bias: bool,
) -> tuple[Array | None, ...]:
    grads = [widen(jnp.zeros_like(memory) if grad is None else grad) for grad in (grad_hidden, grad_memory)]
    _, pull_back = jax.vjp(_lstm, widen(gates), widen(jnp.zeros_like(gates)), [widen(memory)])
    grad_gates, _, grad_state = pull_back(grads)
    return _cast_like(memory, grad_gates, *grad_state, grad_gates.sum(0) if has_bias else None)


@lowering("_thnn_fused_gru_cell", traced_shapes=True)
def gru_cell(
    ctx: Context, input_gates: Array, hidden_gates: Array, hidden: Array, bias1: Array | None, bias2: Array | None
) -> tuple[Array | None, ...]:
    input_gates, hidden_gates, state = _biased(input_gates, bias1), _biased(hidden_gates, bias2), [widen(hidden)]
    workspace = jnp.concatenate([input_gates, hidden_gates, *state], -1)
    return _cast_like(hidden, *_gru(input_gates, hidden_gates, state), workspace)


@lowering("_thnn_fused_gru_cell_backward", traced_shapes=True)
def gru_cell_backward(ctx: Context, grad: Array, workspace: Array, has_bias: bool) -> tuple[Array | None, ...]:
    width = 3 * grad.shape[-1]
    input_gates, hidden_gates, hidden = jnp.split(widen(workspace), [width, 2 * width], -1)
    *grad_gates, grad_state = jax.vjp(_gru, input_gates, hidden_gates, [hidden])[1]([widen(grad)])
    return _cast_like(grad, *grad_gates, *grad_state, *(gates.sum(0) if has_bias else None for gates in grad_gates))


def _where_active(active: Array | None, state: State, otherwise: State) -> State:
    """`state` for the sequences that have not ended at this step, and `otherwise` for the rest."""
    return state if active is None else [jnp.where(active[:, None], *pair) for pair in zip(state, otherwise)]


@lowering("lazyxla::recurrence", traced_shapes=True)
def recurrence(
    ctx: Context,
    cell: str,
    input_gates: Array,
    initial: State,
    weights: list[Array],
    active: Array | None,
    reverse: bool,
) -> tuple[State, Array]:
    weight, bias, *projection = weights
    transposed = weight.T

    def step(state: State, inputs: tuple[Array, Array | None]) -> tuple[State, tuple[State, Array]]:
        input_gates, active = inputs
        hidden_gates = wide_matmul(state[0], transposed) + widen(bias)
        new = _CELLS[cell](widen(input_gates), hidden_gates, [widen(part) for part in state])
        new = [cast(part, weight.dtype) for part in new]
        if projection:
            new[0] = linear(new[0], *projection)
        state = _where_active(active, new, state)
        return state, (state, hidden_gates)

    return lax.scan(step, list(initial), (input_gates, active), reverse=reverse)[1]


def _weight_gradient(ctx: Context, grad: Array, x: Array) -> Array:
    """One large product over all steps, which is much faster than a small one added up in the loop."""
    return wide_matmul(keep_transpose(ctx, lax.collapse(grad, 0, 2).T), lax.collapse(x, 0, 2))


@lowering("lazyxla::recurrence_backward", traced_shapes=True)
def recurrence_backward(
    ctx: Context,
    cell: str,
    grad_states: State,
    input_gates: Array,
    hidden_gates: Array,
    initial: State,
    states: State,
    weights: list[Array],
    active: Array | None,
    reverse: bool,
) -> tuple[Array, State, list[Array]]:
    weight, _, *projection = map(widen, weights)
    previous = [
        widen(jnp.concatenate([later[1:], first[None]] if reverse else [first[None], later[:-1]]))
        for first, later in zip(initial, states)
    ]

    def step(
        carried: State, inputs: tuple[State, Array, Array, State, Array | None]
    ) -> tuple[State, tuple[Array, ...]]:
        own, input_gates, hidden_gates, state, active = inputs
        total = [later + widen(now) for later, now in zip(carried, own)]
        grad_new = _where_active(active, total, [jnp.zeros_like(part) for part in total])
        grad_cell = [wide_matmul(grad_new[0], *projection), grad_new[1]] if projection else grad_new
        new, pull_back = jax.vjp(_CELLS[cell], widen(input_gates), hidden_gates, state)
        grad_input_gates, grad_hidden_gates, grad_state = pull_back(grad_cell)
        grad_state[0] += wide_matmul(grad_hidden_gates, weight)
        return _where_active(active, grad_state, total), (grad_input_gates, grad_hidden_gates, grad_new[0], new[0])

    grad_initial, stacked = lax.scan(
        step,
        [widen(jnp.zeros_like(part)) for part in initial],
        (list(grad_states), input_gates, hidden_gates, previous, active),
        reverse=not reverse,
    )
    grad_input_gates, grad_hidden_gates, grad_hidden, unprojected = stacked
    grad_weights = [_weight_gradient(ctx, grad_hidden_gates, previous[0]), grad_hidden_gates.sum((0, 1))]
    if projection:
        grad_weights.append(_weight_gradient(ctx, grad_hidden, unprojected))
    return jax.tree.map(lambda grad: cast(grad, input_gates.dtype), (grad_input_gates, grad_initial, grad_weights))
