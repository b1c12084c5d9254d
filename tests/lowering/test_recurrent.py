import copy

import pytest
import torch
from harness import counting, matches_cpu, recorded_ops, slow
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils._pytree import tree_leaves

import lazyxla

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


@pytest.mark.parametrize("batch_first", [slow(False), True])
def test_packing_and_padding(batch_first):
    def call(_, x):
        packed = pack_padded_sequence(x.mT, [3, 1, 1], batch_first)
        padded, lengths = pad_packed_sequence(packed, batch_first, padding_value=-2.5, total_length=4)
        assert packed.batch_sizes.tolist() == [3, 1, 1] == lengths.tolist() and lengths.is_cpu
        rows = [x[0, :2], x[1, :0], x[2]]
        return packed.data, padded, pad_sequence(rows, batch_first, 7.0, "left" if batch_first else "right")

    check(nn.Identity(), call, (3, 3, 2, 2))


def test_padding_casts_and_broadcasts_sequences_that_differ():
    matches_cpu(lambda x: pad_sequence([x, x[:1, :1].long()]), 3 * torch.randn(2, 3))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([1, 2], "sorted in decreasing order"), ([1, 0], "greater than 0"), ([1], "equal to batch_size")],
)
def test_bad_lengths_get_the_cpus_error(lengths, message):
    x = torch.ones(2, 2, device="xla")
    with pytest.raises(RuntimeError, match=message):
        pack_padded_sequence(x, lengths)
    with pytest.raises(RuntimeError, match="1D CPU int64"):
        pack_padded_sequence(x, torch.tensor(lengths).to("xla"))


def test_packed_sequences_record_the_same_ops_for_any_lengths():
    lstm = nn.LSTM(2, 3, bidirectional=True).to("xla")

    def ops(lengths):
        rows = [torch.ones(length, 2).to("xla").requires_grad_() for length in lengths]
        output, (final, _) = lstm(pack_sequence(rows, enforce_sorted=False))
        loss = pad_packed_sequence(output)[0].sum() + final.sum()
        return recorded_ops(loss, *torch.autograd.grad(loss, [*rows, *lstm.parameters()]))

    assert ops([3, 3, 3]) == ops([2, 7, 4]) == ops([5, 2, 5])


def test_a_pure_function_that_packs_is_traced_once():
    calls = []

    def repack(x):
        return pad_packed_sequence(pack_sequence([x[0], x[1, :2]]))[0]

    x, pure = torch.randn(2, 3), lazyxla.assume_pure(lambda x: calls.append(None) or repack(x))
    for _ in range(2):
        torch.testing.assert_close(pure(x.to("xla")).cpu(), repack(x))
    assert len(calls) == 1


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
