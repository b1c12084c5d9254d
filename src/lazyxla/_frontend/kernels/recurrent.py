"""RNN, LSTM and GRU with one loop in the graph for each layer and direction, where PyTorch would unroll them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend.kernel_table import composite
from lazyxla._frontend.wrappers import gradients_through, is_plain


def define_ops(library: torch.library.Library) -> None:
    """Defines the fused ops, which have lowerings and no kernel on the CPU."""
    library.define(
        "recurrence(str cell, Tensor input_gates, Tensor[] initial, Tensor[] weights, Tensor? active, bool reverse)"
        " -> (Tensor[] states, Tensor hidden_gates)"
    )
    library.define(
        "recurrence_backward(str cell, Tensor[] grad_states, Tensor input_gates, Tensor hidden_gates, Tensor[] initial,"
        " Tensor[] states, Tensor[] weights, Tensor? active, bool reverse) -> (Tensor, Tensor[], Tensor[])"
    )


class Loop(NamedTuple):
    """One layer in one direction.

    It maps its operands to each part of the state after each step. The operands are the input's share of the gates
    for all steps, the parts of the initial state, the hidden weight and bias, and an LSTM's projection if it has one.
    """

    cell: str
    #: For each step and sequence, whether the sequence lasts that long. Where it does not, its state is held.
    active: Tensor | None
    reverse: bool

    def split(self, operands: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        weights_start = 3 if self.cell == "lstm" else 2
        return operands[0], list(operands[1:weights_start]), list(operands[weights_start:])

    def unrolled(self, operands: Sequence[Tensor]) -> list[Tensor]:
        input_gates, state, (weight, bias, *projection) = self.split(operands)
        order = slice(None, None, -1 if self.reverse else 1)
        states = []
        for time, gates in list(enumerate(input_gates.unbind()))[order]:
            new = _step(self.cell, gates, F.linear(state[0], weight, bias), state)
            if projection:
                new[0] = F.linear(new[0], *projection)
            if self.active is not None:
                new = [torch.where(self.active[time, :, None], *pair) for pair in zip(new, state)]
            states.append(state := new)
        return [torch.stack(part) for part in zip(*states[order])]


def _step(cell: str, input_gates: Tensor, hidden_gates: Tensor, state: list[Tensor]) -> list[Tensor]:
    if cell == "lstm":
        admit, forget, candidate, emit = (input_gates + hidden_gates).chunk(4, -1)
        memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * memory.tanh(), memory]
    if cell == "gru":
        reset, update, _ = (input_gates + hidden_gates).sigmoid().chunk(3, -1)
        candidate = (input_gates.chunk(3, -1)[2] + reset * hidden_gates.chunk(3, -1)[2]).tanh()
        return [(state[0] - candidate) * update + candidate]
    return [(torch.tanh if cell == "rnn_tanh" else torch.relu)(input_gates + hidden_gates)]


class Recurrence(torch.autograd.Function):
    """A `Loop` as one op, with one more for its gradient."""

    @staticmethod
    def forward(ctx: Any, loop: Loop, *operands: Tensor) -> tuple[Tensor, ...]:
        states, hidden_gates = torch.ops.lazyxla.recurrence(loop.cell, *loop.split(operands), loop.active, loop.reverse)
        ctx.loop = loop
        ctx.save_for_backward(hidden_gates, *states, *operands)
        return tuple(states)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        loop = ctx.loop
        hidden_gates, *saved = ctx.saved_tensors
        states, operands = saved[: len(grads)], saved[len(grads) :]
        if torch.is_grad_enabled() or not all(map(is_plain, grads)):
            return None, *gradients_through(loop.unrolled, operands, ctx.needs_input_grad[1:], grads)
        input_gates, initial, weights = loop.split(operands)
        grad_gates, grad_initial, grad_weights = torch.ops.lazyxla.recurrence_backward(
            loop.cell, grads, input_gates, hidden_gates, initial, states, weights, loop.active, loop.reverse
        )
        return None, grad_gates, *grad_initial, *grad_weights


def _layer(loop: Loop, x: Tensor, initial: list[Tensor], params: list[Tensor], has_biases: bool) -> Sequence[Tensor]:
    input_weight, hidden_weight, *rest = params
    input_bias, hidden_bias = rest[:2] if has_biases else [hidden_weight.new_zeros(len(hidden_weight))] * 2
    projection = rest[2:] if has_biases else rest
    operands = [F.linear(x, input_weight, input_bias), *initial, hidden_weight, hidden_bias, *projection]
    if torch.is_autocast_enabled(x.device.type):
        operands = [operand.to(operands[0].dtype) for operand in operands]
    if len(dtypes := {operand.dtype for operand in operands}) > 1:
        raise RuntimeError(f"{loop.cell}: input, state and weights must have one dtype, but got {dtypes}")
    if not all(map(is_plain, operands)):
        return loop.unrolled(operands)
    return Recurrence.apply(loop, *operands)  # type: ignore[no-untyped-call]


def _network(
    cell: str,
    x: Tensor,
    active: Tensor | None,
    hx: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Runs every layer over [step, sequence, feature]. Returns the output, then each part of the final state."""
    if not len(x):
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    directions = (False, True) if bidirectional else (False,)
    count = len(params) // (layers * len(directions))
    finals: list[list[Tensor]] = []
    for layer in range(layers):
        if layer and dropout and train:
            x = F.dropout(x, dropout)
        outputs = []
        for reverse in directions:
            index = len(finals)
            initial = [part[index] for part in ([hx] if isinstance(hx, Tensor) else hx)]
            own_params = params[index * count : (index + 1) * count]
            states = _layer(Loop(cell, active, reverse), x, initial, own_params, has_biases)
            outputs.append(states[0])
            finals.append([part[0 if reverse else -1] for part in states])
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(part) for part in zip(*finals))


def _register(cell: str) -> None:
    @composite(f"{cell}.input")
    def padded(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *rest, batch_first = arguments
        output, *final = _network(cell, x.transpose(0, 1) if batch_first else x, None, *rest)
        return output.transpose(0, 1) if batch_first else output, *final

    @composite(f"{cell}.data")
    def packed(data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        active = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
        rows = active.flatten().nonzero().squeeze(1).to(data.device)
        x = data.new_zeros(active.numel(), data.shape[1]).index_copy(0, rows, data).unflatten(0, active.shape)
        output, *final = _network(cell, x, active.to(data.device), *rest)
        return output.flatten(0, 1).index_select(0, rows), *final


def _register_cell(cell: str) -> None:
    fused = _torch_private.composite_kernel(_torch_private.find_op(f"aten::{cell}_cell"))

    @composite(f"{cell}_cell")
    def one_step(x: Tensor, hx: Tensor | list[Tensor], *params: Tensor | None) -> object:
        """PyTorch takes a fused op on the device, which has no forward-mode derivative."""
        state = [hx] if isinstance(hx, Tensor) else hx
        if all(is_plain(operand) for operand in (x, *state, *params) if operand is not None):
            return fused(x, hx, *params)
        input_weight, hidden_weight, input_bias, hidden_bias = cast(list[Tensor], [*params, None, None][:4])
        new = _step(cell, F.linear(x, input_weight, input_bias), F.linear(state[0], hidden_weight, hidden_bias), state)
        return tuple(new) if cell == "lstm" else new[0]


for _cell in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _register(_cell)
for _cell in ("lstm", "gru"):
    _register_cell(_cell)
