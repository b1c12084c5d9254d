"""`torch.compile` gives the lazy mode's results, at one node for each region."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import counting, slow
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazyxla


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def train(model, forward, batches):
    torch.manual_seed(1)
    optimizer, costs, losses = torch.optim.AdamW(model.parameters()), [], []
    for batch in batches:
        with counting() as cost:
            optimizer.zero_grad()
            loss = forward(batch()).square().mean()
            loss.backward()
            optimizer.step()
        costs.append(cost)
        losses.append(loss.item())
    return (losses, lazyxla.to_cpu(model.state_dict()), lazyxla.get_rng_state()), costs


def compare_training(model, batches, backend="openxla"):
    lazy, compiled = copy.deepcopy(model).to("xla"), copy.deepcopy(model).to("xla")
    want, _ = train(lazy, lazy, batches)
    got, costs = train(compiled, torch.compile(compiled, backend=backend), batches)
    torch.testing.assert_close(got[:2], want[:2], rtol=1e-4, atol=1e-5)
    assert got[2] == want[2]
    return costs[-1]


def uploads(*shape):
    return [lambda x=x: x.to("xla") for x in torch.randn(4, *shape)]


@pytest.mark.parametrize("backend", ["openxla", "lazyxla"])
def test_a_training_step_is_one_program_with_one_node_each_way(backend):
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(), nn.GELU(), nn.Linear(8, 2))
    cost = compare_training(model, uploads(5, 6), backend)
    assert (cost.compiles, cost.executions, cost.counters["xla::call"]) == (0, 1, 2)
    assert "xla::gelu" not in cost.counters


class Interrupted(nn.Linear):
    def forward(self, x):
        x = super().forward(x).sin()
        torch._dynamo.graph_break()
        return F.dropout(x).cos()


def test_a_graph_break_does_not_split_the_step():
    cost = compare_training(Interrupted(6, 4), uploads(5, 6))
    assert (cost.compiles, cost.executions, cost.counters["xla::call"]) == (0, 1, 4)


def test_bounded_batches_give_the_lazy_results_without_compiling():
    batches = [lambda x=x: lazyxla.bounded(x, 0, 8) for x in map(torch.randn, [(3, 6), (7, 6), (1, 6), (5, 6)])]
    cost = compare_training(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)), batches)
    assert (cost.compiles, cost.executions) == (0, 1)


def mutate(x, y):
    x[1].mul_(2)
    z = x.add_(y).t()
    return z, z[1], (x * y)[1:], x.shape[0]


def with_fallback(x, y):
    return torch.linalg.ldl_factor_ex(x.t() @ x)[0].sin() + y.sum()


def with_cpu_work(x, y):
    return (x * 2).cpu().sin().to(x.device) + y * torch.rand((), device="cpu") + x.new_tensor([1.0, 2.0, 3.0])


def with_mask(x, y):
    return x[x > 0].sum() + y


@pytest.mark.parametrize("function", [mutate, with_fallback, with_cpu_work, with_mask])
@pytest.mark.parametrize("switch", [False, True])
def test_effects_and_aliases_are_the_lazy_modes(function, switch):
    def run(function):
        torch.manual_seed(0)
        results = []
        for rows in (3, 3, 4, 5):
            x, y = torch.randn(rows + 1, 3).to("xla")[1:], torch.randn(3).to("xla")
            results += [function(x, y), x]
            x.add_(1)
        return lazyxla.to_cpu(results)

    with lazyxla.dynamic_shapes(switch):
        torch.testing.assert_close(run(torch.compile(function, backend="openxla")), run(function))


def test_a_bad_index_in_a_region_still_raises():
    lookup = torch.compile(lambda table, index: F.embedding(index, table) + 1, backend="openxla")
    table = torch.randn(4, 2).to("xla")
    lookup(table, torch.tensor([3]).to("xla")).cpu()
    with pytest.raises(IndexError):
        lookup(table, torch.tensor([4]).to("xla")).cpu()


def test_a_changing_float_does_not_compile():
    scale, x = torch.compile(lambda x, factor: (x * factor).sin(), backend="openxla"), torch.randn(3)
    for step in range(6):
        with counting() as cost:
            torch.testing.assert_close(scale(x.to("xla"), step + 0.25).cpu(), (x * (step + 0.25)).sin())
    assert cost.compiles == 0


def test_sync_and_a_compiled_optimizer_step_work_inside_a_compiled_function():
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to("xla")
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            lazyxla.sync()

        for x in torch.randn(4, 5, 3):
            step(x.to("xla"))
        return lazyxla.to_cpu(model.state_dict())

    torch.testing.assert_close(run(torch.compile(backend="openxla")), run(lambda step: step))


def test_eager_mode_runs_each_op_except_in_a_region():
    x = torch.randn(3).to("xla")
    with lazyxla.eager_mode():
        with counting() as each:
            y = (x + 1).sin()
        with counting() as whole:
            z = lazyxla.compile(lambda: (x + 1).sin())()
    assert (each.executions, whole.executions, lazyxla.is_eager_mode()) == (2, 1, False)
    torch.testing.assert_close(y.cpu(), z.cpu())


def test_a_region_whose_shapes_keep_changing_is_padded_and_is_traced_again_once_they_stop():
    def function(x):
        return (x * 2).softmax(0).cumsum(0)

    torch.compiler.reset()
    compiled, costs = torch.compile(function, backend="lazyxla"), []
    for length in 5, 6, 7, 8, 9, 13, 11, 12, 12, 12, 12:
        x = torch.randn(length)
        with counting() as cost:
            torch.testing.assert_close(compiled(x.to("xla")).cpu(), function(x))
        costs.append((cost.compiles, "xla::call" in cost.counters))
    assert costs[5:] == [(0, False)] * 4 + [(1, True), (0, True)]


@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_the_default_backend_is_ours_on_the_device_and_inductor_on_the_cpu(mode, monkeypatch):
    from torch._inductor import compile_fx

    seen = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda graph, *args, **kwargs: seen.append(graph) or graph)
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), torch.randn(5, 6)
    compiled = torch.compile(model, mode=mode)
    want = compiled(x)
    model.to("xla")
    with counting() as cost:
        torch.testing.assert_close(compiled(x.to("xla")).cpu(), want)
        assert torch.compile(lambda: torch.arange(2, device="xla") + 1, mode=mode)().tolist() == [1, 2]
    assert (len(seen), cost.counters["xla::call"]) == (1, 2)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.Tanh())

    def noisy(self, x):
        return self.block(x * torch.rand(x.shape, device=x.device)) * torch.randn_like(x)

    def forward(self, x):
        x = F.dropout(checkpoint(self.noisy, x, use_reentrant=False), 0.2)
        return checkpoint(self.noisy, x, use_reentrant=False)


@pytest.mark.parametrize("backend", ["openxla", slow("inductor")])
def test_a_checkpoint_draws_the_same_numbers_in_both_passes(backend):
    cost = compare_training(Checkpointed(), uploads(5, 6), backend)
    assert (cost.compiles, cost.executions) == (0, 1)


def test_generators_and_copies_work_in_compiled_code():
    def jitter(x, outer):
        own, state = torch.Generator(x.device).manual_seed(5), outer.get_state()
        first = torch.rand(x.shape, device=x.device, generator=outer)
        outer.set_state(state)
        copied = copy.deepcopy({"x": x * 2})["x"].add_(1)
        return torch.empty_like(x).normal_(generator=own) + copied, first, torch.rand_like(x).uniform_(generator=outer)

    def calls(function):
        outer = torch.Generator("xla").manual_seed(1)
        return [function(torch.ones(4, device="xla"), outer) for _ in range(2)]

    torch.testing.assert_close(calls(torch.compile(jitter)), calls(jitter))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_higher_order_ops_work_under_autocast(is_compiled):
    def choose(x):
        with torch.autocast(x.device.type):
            y = checkpoint(torch.mm, x, x, use_reentrant=False)
            return torch.cond(x.sum() > 0, lambda a: a @ a + y, lambda a: a @ a - y, (x,))

    x = torch.randint(4, (3, 3)).float()
    got = (torch.compile(choose) if is_compiled else choose)(x.to("xla"))
    torch.testing.assert_close(got.cpu(), (x @ x * 2).bfloat16())


def test_compiled_code_may_use_a_side_stream():
    def on_the_side(x):
        side = torch.Stream("xla")
        with side:
            y = x.sin() * 2
        torch.accelerator.current_stream().wait_stream(side)
        return y.cos().sum()

    x = torch.ones(3, device="xla", requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (torch.compile(on_the_side), on_the_side)))
