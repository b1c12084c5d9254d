"""Recurrent layers, whose state is held through the padded steps in both directions."""

from typing import Any

import jax.numpy as jnp

from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, require_fixed


@padding_rule("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl")
@padding_rule("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward")
def cell(call: PaddedCall) -> Any:
    require_fixed(*(x.shape[-1] for x in call.tensors()))
    return call.masked(0).run()


@padding_rule("lazyxla::recurrence")
def recurrence(call: PaddedCall) -> Any:
    gates, active = call["input_gates"], call["active"]
    require_fixed(*(size for weight in call["weights"] for size in weight.shape))
    if gates.dynamic_axes([0]):
        active = (active or Padded(jnp.ones(gates.array.shape[:2], bool), gates.shape[:2])).masked(False)
    return call.run(active=active)


@padding_rule("lazyxla::recurrence_backward")
def recurrence_backward(call: PaddedCall) -> Any:
    call = call.masked(0)
    # Going backwards, the last real step starts from the state of the step after it.
    states = [state.masked(initial.array, [0]) for state, initial in zip(call["states"], call["initial"])]
    return recurrence(call.with_args(states=states))
