"""Graphs that run as several programs: those that never repeat, and those with an op that cannot be padded."""

import copy
import random

import pytest
import torch
from harness import counting
from torch import nn

import lazyxla

DEPTHS = random.Random(0).sample(range(2, 40), 16)


def chain(depth):
    x = want = torch.full((3,), 0.5)
    with counting() as cost:
        x = x.to("xla")
        for _ in range(depth):
            x, want = (x * 1.1).tanh(), (want * 1.1).tanh()
        lazyxla.sync()
    torch.testing.assert_close(x.cpu(), want)
    return cost


def test_a_loop_of_changing_length_settles_and_is_whole_again_once_it_repeats():
    with lazyxla.explain(quiet=True) as report:
        costs = list(map(chain, DEPTHS))
    assert sum(cost.compiles for cost in costs[6:]) == 0 and costs[-1].executions == 2 * DEPTHS[-1]
    assert "another structure each time" in str(report)
    assert [chain(41).executions for _ in range(4)] == [82, 82, 1, 1]


def test_a_full_graph_is_never_split():
    step = lazyxla.compile(lambda x, depth: [x := x.sin() for _ in range(depth)][-1], full_graph=True)
    with counting() as cost, pytest.warns(lazyxla.RecompileWarning):
        for depth in DEPTHS[:10]:
            kept = step(torch.ones(3).to("xla"), depth)
    assert cost.executions == 10 and kept.shape == (3,)


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_a_list_of_changing_length_is_joined_in_chunks(join):
    rng, compiles = random.Random(1), []
    for count in rng.sample(range(3, 60), 36):
        parts = [torch.randn(2, 3 if join is torch.stack else rng.randint(2, 5)) for _ in range(count)]
        with counting() as cost:
            got = join(lazyxla.to_device(parts), 1).cpu()
        assert torch.equal(got, join(parts, 1))
        compiles.append(cost.compiles)
    assert sum(compiles[8:]) <= 2, "only a size that changes for the first time, or passes its bound, still compiles"
    assert sum(compiles[16:]) == 0


def test_a_bad_index_in_a_piece_is_raised_and_skips_the_step():
    cpu = nn.ModuleDict({"table": nn.Embedding(5, 3), "cell": nn.Linear(3, 3)})
    model = copy.deepcopy(cpu).to("xla")

    def step(model, words):
        model.zero_grad()
        state = model["table"].weight.new_zeros(1, 3)
        for word in words:
            state = model["cell"](state + model["table"](torch.tensor([word]).to(state.device))).tanh()
        state.sum().backward()
        torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1).step()
        lazyxla.sync(wait=True)

    for length in 2, 3, 4, 5, 6, 7, 8:
        step(model, [1, 2] * length), step(cpu, [1, 2] * length)
    with counting() as cost, pytest.raises(IndexError, match="index 7"):
        step(model, [1, 7, 2])
    assert cost.counters["LaunchInPieces"] == 1
    step(model, [3, 4, 0]), step(cpu, [3, 4, 0])
    torch.testing.assert_close(lazyxla.to_cpu(model.state_dict()), cpu.state_dict())


def test_only_the_op_without_a_rule_compiles_for_each_size():
    def program(x):
        return torch.fft.fft((x * 2).cumsum(0)).abs().softmax(0)

    with (
        lazyxla.explain(quiet=True) as report,
        pytest.warns(lazyxla.RecompileWarning, match="_fft_r2c runs at its exact"),
    ):
        for length in range(20, 30):
            x = torch.randn(length)
            with counting() as cost:
                got = program(x.to("xla")).cpu()
            torch.testing.assert_close(got, program(x), atol=1e-5, rtol=1e-4)
    assert (cost.compiles, cost.executions, cost.counters["PaddedLaunch"]) == (1, 3, 2)
    assert "It compiles for each new size" in str(report)


def test_only_a_traced_function_compiles_for_each_size():
    body = lazyxla.assume_pure(lambda x: x.sin().cumsum(0))
    for length in range(20, 26):
        x = torch.randn(length)
        with counting() as cost:
            got = body(x.to("xla") * 2).softmax(0).cpu()
        torch.testing.assert_close(got, (x * 2).sin().cumsum(0).softmax(0))
    assert (cost.compiles, cost.executions, cost.counters["PaddedLaunch"]) == (1, 3, 2)


def test_only_the_op_whose_constant_changes_compiles_for_each_value():
    def program(x, scale):
        return nn.functional.interpolate(x.sin().cos().exp(), scale_factor=scale).tanh().atan().erf().sinh().neg().abs()

    x = torch.randn(1, 2, 40)
    with (
        lazyxla.explain(quiet=True) as report,
        pytest.warns(lazyxla.RecompileWarning, match="nearest1d keeps changing"),
    ):
        for step in range(9):
            with counting() as cost:
                got = program(x.to("xla"), 1.5 - step / 32).cpu()
            torch.testing.assert_close(got, program(x, 1.5 - step / 32))
    assert (cost.compiles, cost.executions) == (1, 3)
    assert "another structure" not in str(report)
