import copy

import pytest
import torch
from harness import counting, matches_cpu
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def check(module, call, *shapes):
    def with_gradients(*inputs):
        moved = copy.deepcopy(module).to(inputs[0].device, torch.float64)
        results = tree_leaves(call(moved, *inputs))
        loss = sum(result.sin().sum() for result in results)
        return results, torch.autograd.grad(loss, (*inputs, *moved.parameters()))

    matches_cpu(with_gradients, *(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes))


def test_layers_and_directions():
    check(
        nn.RNN(2, 3, 2, "relu", bias=False, bidirectional=True, batch_first=True), nn.RNN.__call__, (2, 4, 2), (4, 2, 3)
    )


@pytest.mark.parametrize("module", [nn.GRU(2, 3), nn.LSTM(2, 3, proj_size=2, bidirectional=True)], ids=["gru", "lstm"])
def test_packed_sequences(module):
    def call(module, x):
        output, final = module(pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))
        return pad_packed_sequence(output)[0], final

    check(module, call, (4, 3, 2))


def test_cells():
    def call(cells, x, h):
        return cells[0](x, (h, h))[1], cells[0](x), cells[1](x, h), cells[2](x, h)

    check(nn.ModuleList([nn.LSTMCell(2, 3), nn.GRUCell(2, 3), nn.GRUCell(2, 3, bias=False)]), call, (4, 2), (4, 3))


def test_gradient_penalty():
    check(nn.GRU(2, 2), lambda gru, x: torch.autograd.grad(gru(x)[0].sum(), x, create_graph=True), (2, 1, 2))


def test_torch_func():
    lstm = nn.LSTM(2, 2).double()

    def derivatives(x):
        run = lstm.to(x.device)
        return torch.func.grad(lambda x: run(x)[0].sum())(x), torch.func.jvp(lambda x: run(x)[0], (x,), (x,))

    matches_cpu(derivatives, torch.randn(2, 1, 2, dtype=torch.float64))


def test_graph_does_not_grow_with_the_sequence():
    def recorded(steps):
        lstm, x = nn.LSTM(2, 3).to("xla"), torch.ones(steps, 2, 2, device="xla")
        with counting() as cost:
            lstm(x)[0].sum().backward()
        return {name: count for name, count in cost.counters.items() if name.startswith(("xla::", "lazyxla::"))}

    assert recorded(3) == recorded(30)
