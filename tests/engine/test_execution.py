"""When graphs run, and what they cost."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import counting, late_compiles, matches_cpu, run_program
from torch import nn

import lazyxla
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr


def test_ops_wait_for_sync_and_run_as_one_program():
    x = torch.arange(6.0).to("xla")
    with counting() as recording:
        y = ((x + 1) * x).view(2, 3).sum(0)
    with counting() as running:
        lazyxla.sync()
        assert y.tolist() == [12, 22, 36]
    assert (recording.executions, running.executions) == (0, 1)


def test_a_read_runs_only_its_ancestors_and_nothing_twice():
    x = torch.ones(3).to("xla")
    shared = x + 1
    first, (values, places) = shared * 2, (shared * 3).sort()
    with counting() as cost:
        values.cpu(), shared.cpu(), places.cpu()
    assert cost.executions == 1
    with counting() as cost:
        assert first.tolist() == [4] * 3
    assert cost.executions == 1


OPTIMIZERS = [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {"amsgrad": True}), (torch.optim.AdamW, {})]


@pytest.mark.parametrize("form", [{}, {"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_a_loop_written_for_cuda_trains_like_the_cpu_and_stops_compiling(kind, options, form):
    compiles = []

    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3)).to(device)
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **options, **form)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for _ in range(6):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(12, 8).to(device)), torch.randint(3, (12,)).to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            compiles.append(lazyxla.metrics.compiles())
        return list(model.parameters()), [
            state.get("step", torch.zeros(())).item() for state in optimizer.state.values()
        ]

    matches_cpu(train, rtol=1e-4, atol=1e-5)
    assert compiles[-5] == compiles[-1]


def evaluate_modules(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))).to(device)
    total = torch.zeros((), device=device)
    with torch.no_grad():
        for _ in range(400):
            total += model(torch.randn(5, 8).to(device)).square().mean()
    return total


def descend_by_hand(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    for _ in range(300):
        (weight.sin() - 0.5).square().sum().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad
        weight.grad = None
    return weight


def read_and_accumulate(device):
    total = torch.zeros((), device=device)
    for step in range(600):
        scores = torch.full((3,), step / 600).to(device).exp()
        scores.sum().item()
        total += scores.max()
    return total


@pytest.mark.parametrize("loop", [evaluate_modules, descend_by_hand, read_and_accumulate])
def test_a_loop_that_marks_no_steps_reuses_its_programs(loop, monkeypatch):
    monkeypatch.setenv("LAZYXLA_MAX_PENDING_OPS", "100")
    with counting() as cost:
        matches_cpu(loop, rtol=1e-4, atol=1e-5)
    assert cost.compiles <= 4
    assert cost.counters["SizeLimitCut"] >= 8


def test_a_long_chain_needs_no_recursion(monkeypatch):
    monkeypatch.setenv("LAZYXLA_MAX_PENDING_OPS", "1000000")
    x = torch.zeros(4, device="xla")
    for _ in range(100_000):
        x = x + 1
    del x
    with counting() as cost:
        lazyxla.sync()
    assert cost.executions == 0


def test_python_numbers_never_recompile():
    x = torch.ones(5, device="xla")

    def step(i):
        # Through 0, 1 and each default on the way.
        value = (i - 4) / 2
        x.copy_(torch.add(x * value, x, alpha=value).clamp(max=value + 9) / (i + 1) + torch.full_like(x, value))
        x.copy_(F.layer_norm(x, (5,), eps=1e-5 * (i - 5) ** 2 + 1e-5) + F.dropout(x, 0.1 * i + 0.05))
        torch.manual_seed(i)

    assert late_compiles(step, steps=9, warm_up=2) == 0


def test_dead_inputs_are_donated_and_live_ones_are_not():
    x = torch.ones(64, device="xla")
    lazyxla.sync()
    x.add_(1)
    lazyxla.sync()
    assert met.metric_data("InputOutputAliasCount")[2][-1][1] == 1
    kept = x.clone()
    x.add_(1)
    with counting() as cost:
        lazyxla.sync()
    assert (cost.compiles, kept[0].item(), x[0].item()) == (0, 2, 3)


def test_the_compile_cache_is_bounded(monkeypatch):
    monkeypatch.setenv("XLA_COMPILATION_CACHE_SIZE", "3")
    for rank in range(1, 6):
        assert torch.ones([2] * rank, device="xla").sum().item() == 2**rank
    assert xr.get_num_cached_compilation_graph() == 3


def test_a_step_region_is_one_program_however_many_optimizers_step():
    weights = [nn.Parameter(torch.ones(2).to("xla")) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=0.5) for weight in weights]

    @lazyxla.compile
    def step():
        (weights[0] * weights[1]).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    with counting() as cost:
        step()
    assert (cost.executions, weights[0].tolist()) == (1, [0.5, 0.5])


def test_an_inner_optimizer_does_not_end_the_outer_ones_step():
    class Outer(torch.optim.Optimizer):
        def step(self):
            inner.step()
            weight.data.mul_(2)

    weight = nn.Parameter(torch.ones(2).to("xla"))
    inner = torch.optim.SGD([weight], lr=0.25)
    weight.sum().backward()
    with counting() as cost:
        Outer([weight], {}).step()
        assert weight.tolist() == [1.5, 1.5]
    assert cost.executions == 1


def test_full_graph_and_max_different_graphs_are_enforced():
    x = torch.ones(3).to("xla")
    with pytest.raises(RuntimeError, match="'peek' has full_graph=True"), lazyxla.compile(full_graph=True, name="peek"):
        (x + 1).sum().item()
    double = lazyxla.compile(lambda x: x * 2, max_different_graphs=1)
    assert double(x).tolist() == double(x).tolist() == [2] * 3
    with pytest.raises(RuntimeError, match="max_different_graphs=1"):
        double(x[:2])


def test_step_closures_run_after_the_step_in_order():
    seen = []
    x = torch.ones((), device="xla") * 3
    lazyxla.after_step(lambda value: seen.append(value.item()), (x,))
    lazyxla.after_step(lambda: seen.append(threading.current_thread().name), run_async=True)
    lazyxla.after_step(lambda: 1 / 0, run_async=True)
    assert seen == []
    lazyxla.sync()
    with pytest.raises(ZeroDivisionError):
        lazyxla.wait()
    assert seen[0] == 3 and seen[1].startswith("lazyxla-closures")


def test_other_threads_upload_compute_and_read_while_steps_run():
    weight = torch.zeros(256, device="xla")

    def work(i):
        snapshot = weight.cpu()
        return snapshot.min() == snapshot.max(), (torch.full((8,), float(i)).to("xla") * 2).sum().item() == 16 * i

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(work, range(90))
        for _ in range(200):
            weight += 1
            lazyxla.sync()
        assert all(map(all, results))
    assert weight[0].item() == 200


def test_an_op_without_a_lowering_runs_on_the_cpu_in_all_its_forms():
    def run(x):
        out, add_relu = x.new_empty(0), torch.ops.aten._add_relu
        add_relu.out(x, x, out=out)
        return out, add_relu(x, x), torch.ops.aten._add_relu_(x[1:], -x[:-1])

    matches_cpu(run, torch.tensor([0.0, 3, -1, 3]), fallbacks=["aten::_add_relu", "aten::_add_relu_"])


def test_importing_starts_no_runtime_and_leaves_the_users_jax_alone():
    done = run_program("""
        import jax, torch_xla
        from jax._src import xla_bridge
        print(xla_bridge.backends_are_initialized(), end=" ")
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            total = torch.ones(2, 2, dtype=torch.float64, device="xla") + torch.arange(2, device="xla")
            print(total.cpu().dtype, end=" ")
        print(jax.numpy.ones(1).dtype)
        x = torch.ones(3, device="xla", requires_grad=True)
        (x * x).sum().backward()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False torch.float64 float32\n", "")


def test_a_growing_list_of_tokens_does_not_compile_the_model_again():
    table = torch.randn(9, 9)

    def generate(device, count):
        tokens, mask, weights = torch.tensor([[1, 2]]).to(device), torch.ones(1, 2).long().to(device), table.to(device)
        for _ in range(count):
            seen = (
                torch.nn.functional.pad(mask, (0, 40 - mask.shape[1])).sum()
                + torch.arange(mask.shape[1], device=device)[-1]
            )
            best = (weights[tokens[:, -1]] * seen).sin().argmax(-1)
            tokens, mask = torch.cat([tokens, best[:, None]], 1), torch.cat([mask, mask.new_ones(1, 1)], 1)
            tokens[:, 0] += 1
            lazyxla.sync()
        return tokens

    with counting() as cost:
        assert generate("xla", 30).tolist() == generate("cpu", 30).tolist()
    assert (cost.compiles, cost.executions, cost.fallbacks) == (2, 30, {})
