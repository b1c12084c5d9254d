"""When a graph is padded, how far, and when it gets a program for its exact sizes after all."""

import gc
import random
import warnings

import pytest
import torch
from harness import counting
from torch import nn

import lazyxla
from lazyxla._backend import capacity
from lazyxla._engine import engine as engine_module
from lazyxla._engine.engine import engine
from lazyxla._frontend.slot import slot_of
from lazyxla._passes import work


def run(*shape):
    """Says how a small graph ran at this shape, and what it compiled."""
    x = torch.randint(-3, 4, shape).float()
    with counting() as cost:
        got = (x.to("xla") * 2).cumsum(0).flip(0).cpu()
    torch.testing.assert_close(got, (x * 2).cumsum(0).flip(0))
    return ("padded" if "PaddedLaunch" in cost.counters else "exact") + " compiled" * cost.compiles


def padded_shape(tensor):
    return slot_of(tensor).node.buffer.padded_shape


def test_the_second_size_compiles_for_a_range_and_an_exact_program_still_wins():
    assert [run(n) for n in (9, 12, 5, 30, 9)] == ["exact compiled", "padded compiled", "padded", "padded", "exact"]


def test_sizes_that_come_three_times_running_get_an_exact_program_and_then_need_a_longer_run():
    assert [run(n) for n in (9, 12, 12, 12, 12)][2:] == ["padded", "exact compiled", "exact"]
    assert [run(15) for _ in range(8)] == ["padded"] * 7 + ["exact compiled"]


def test_a_cache_that_grows_from_the_same_start_stops_compiling():
    def decode():
        with counting() as cost:
            cache = torch.ones(5).to("xla").exp()
            for _ in range(12):
                lazyxla.sync()
                cache = torch.cat([cache, cache.mean(0, keepdim=True)])
            torch.testing.assert_close(cache.cpu(), torch.ones(17).exp())
        return cost.compiles

    assert [decode() for _ in range(9)][1:] == [0] * 8


def test_a_short_last_batch_compiles_only_in_the_first_epoch():
    epochs = [[run(n) for n in (8, 8, 3)] for _ in range(5)]
    assert epochs[1:] == [["exact", "exact", "padded"]] * 4


def test_sizes_that_were_equal_or_fixed_by_chance_cost_one_compile_each():
    shapes = (4, 4, 3), (6, 6, 3), (7, 7, 3), (7, 5, 3), (4, 6, 3), (4, 6, 5), (5, 5, 2)
    assert [run(*shape).endswith("compiled") for shape in shapes] == [True, True, False, True, False, True, False]


def test_other_dimensions_are_other_skeletons():
    for dim, length in (0, 5), (1, 6):
        with counting() as cost:
            assert torch.ones(length, length).to("xla").sum(dim).tolist() == [length] * length
        assert "PaddedLaunch" not in cost.counters


def test_sizes_that_have_often_changed_need_a_long_run_for_an_exact_program():
    assert {run(n) for n in (9, 5)} == {"exact compiled", "padded compiled"}
    assert {run(n) for n in (6, 7, 5, 6, 6, 6, 6, 7, 7, 7)} == {"padded"}
    assert [run(8) for _ in range(16)].count("exact compiled") == 1


def test_a_mask_of_one_size_gets_no_program_for_each_count():
    def select(count):
        x = torch.arange(50.0).to("xla")
        with counting() as cost:
            assert (x < count).nonzero().sum().item() == sum(range(count))
        return cost.compiles

    (torch.arange(60.0).to("xla") < 9).nonzero().sum().item()
    assert sum([select(count) for _ in range(5) for count in (3, 4, 5, 6)][4:]) == 0


def test_a_cheap_size_gets_room_beside_a_costly_one():
    for rows, count in (2000, 3), (2100, 4), (2050, 20):
        with counting() as cost:
            total = torch.ones(rows, 1000).to("xla").cumsum(0)[:, 0].sum() + torch.ones(count).to("xla").sum()
            assert total.item() == rows * (rows + 1) // 2 + count
    assert cost.compiles == 0


def test_wasted_work_earns_tighter_bounds_and_then_an_exact_program(monkeypatch):
    monkeypatch.setattr(work, "_TO_COMPILE", 4000)
    monkeypatch.setattr(work, "_TO_RECORD", 150)
    run(2**13), run(2**13 - 9)
    sizes = random.Random(0).sample(range(2**11 + 1, 2**11 + 99), 12)
    assert [run(n) for n in sizes].count("padded compiled") == 1
    assert "exact compiled" in [run(n) for _ in range(120) for n in sizes[:2]]


def test_a_small_graph_is_not_padded_to_the_size_of_a_huge_one(monkeypatch):
    monkeypatch.setattr(work, "_TO_COMPILE", 100_000)
    run(2**21)
    y = (torch.ones(40).to("xla") * 2).cumsum(0).flip(0)
    lazyxla.sync()
    assert (padded_shape(y) or y.shape)[0] < 100


def test_a_model_of_another_width_is_not_padded():
    for width in 3, 5, 7:
        model = nn.Linear(4, width).to("xla")
        with counting() as cost:
            model(torch.ones(2, 4).to("xla")).sum().backward()
            torch.optim.Adam(model.parameters()).step()
        assert "PaddedLaunch" not in cost.counters


def test_like_graphs_over_the_tensors_of_a_steady_step_stop_refitting_them():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5), nn.Linear(5, 6)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(7):
        with counting() as cost:
            optimizer.zero_grad()
            model(torch.ones(2, 3).to("xla")).sum().backward()
            optimizer.step()
            norms = [p.detach().norm().item() for p in model.parameters()]
    assert norms == pytest.approx([p.detach().cpu().norm().item() for p in model.parameters()])
    assert cost.compiles == 0 and not {"Refit", "PaddedLaunch"} & set(cost.counters)


def test_a_growing_result_stays_padded_between_programs():
    cache, want = torch.zeros(2, 3, 4).to("xla"), torch.zeros(2, 3, 4)
    for step in range(24):
        new = torch.full((2, 1, 4), float(step))
        with counting() as cost:
            cache = torch.cat([cache, new.to("xla")], 1)
            lazyxla.sync()
        want = torch.cat([want, new], 1)
        assert step < 2 or (cost.compiles, cost.counters.get("Refit")) == (0, None)
    assert padded_shape(cache)[1] > cache.shape[1] == 27
    assert torch.equal(cache[1, 2:].cpu(), want[1, 2:])


def test_a_padded_result_leaves_the_device_with_its_real_shape(tmp_path):
    results = [torch.arange(float(n)).to("xla").view(-1, 1) + 1 for n in (3, 5) if lazyxla.sync() is None]
    lazyxla.sync()
    y, want = results[1], torch.arange(1.0, 6).view(-1, 1)
    assert padded_shape(y)
    torch.save(y, tmp_path / "y.pt")
    assert torch.equal(torch.load(tmp_path / "y.pt").cpu(), want)
    assert y.untyped_storage().nbytes() == want.nbytes
    assert lazyxla.to_jax(y).tolist() == want.tolist()


def test_a_padded_program_that_does_not_fit_runs_exact(monkeypatch):
    monkeypatch.setattr(engine_module, "_TOO_LARGE_TO_QUEUE", 0)
    monkeypatch.setattr(capacity, "shortage", lambda nbytes: "too much" if nbytes > 2000 else None)
    assert [run(n) for n in (90, 100, 95)] == ["exact compiled", "exact compiled compiled", "exact compiled"]


def test_a_bounded_size_and_a_changing_one_go_together():
    for rows, length, bound in (3, 7, 4), (2, 9, 6), (4, 8, 5), (1, 6, 7):
        x = torch.randn(rows, length)
        with counting() as cost:
            y = lazyxla.bounded(x, 0, bound)
            got = lazyxla.to_cpu([y.softmax(0).mean(1), y.flatten()[1:], y.var()])
        torch.testing.assert_close(got, [x.softmax(0).mean(1), x.flatten()[1:], x.var()])
    assert cost.compiles == 0


def test_one_setting_turns_padding_off_and_the_warning_says_so(monkeypatch):
    monkeypatch.setenv("LAZYXLA_AUTO_PADDING", "0")
    with pytest.warns(lazyxla.RecompileWarning, match=r"was \[9\], now \[10\]. Unset LAZYXLA_AUTO_PADDING"):
        assert {run(n) for n in range(2, 12)} == {"exact compiled"}


def test_explain_gives_the_dynamic_sizes_their_bounds_and_the_waste():
    with lazyxla.explain(quiet=True) as report, warnings.catch_warnings(action="error"):
        for length in 41, 57, 50:
            torch.ones(32, length).to("xla").sin().sum().item()
    (program,) = report.padded
    assert (program.sizes, program.launches) == ("input 0 is [32, <=512]", 2)
    assert program.padding_share == pytest.approx(1 - 107 / 1024, abs=0.01)
    assert "compiled for a range: input 0 is [32, <=512]" in str(report) and "90% of the work spent on" in str(report)


@pytest.mark.slow
def test_the_host_keeps_no_more_after_many_more_shapes():
    def objects_after(shapes):
        for rows, columns in shapes:
            torch.ones(rows, columns).to("xla").sum(0).cpu()
        gc.collect()
        return len(gc.get_objects())

    shapes = [(rows, columns) for rows in range(2, 112) for columns in range(2, 112)]
    random.shuffle(shapes)
    with counting() as cost:
        counts = [objects_after(shapes[start::12]) for start in range(12)]
    # The tables are emptied when they are full, so the count rises and falls.
    assert max(counts[8:]) - counts[0] < 1.3 * (max(counts[:8]) - counts[0])
    assert cost.compiles <= 6 and len(engine.programs) <= 6


def test_an_op_that_takes_another_way_for_a_size_of_one_is_not_padded_from_it():
    def draws(count):
        torch.manual_seed(1)
        return torch.multinomial(torch.ones(4, 8).to("xla"), count, replacement=True).tolist()

    first = draws(1)
    engine.forget_programs()
    for size in 5, 7, 1:
        last, norms = draws(size), torch.full((3, size), 1e25).to("xla").norm(dim=1).cpu()
    assert last == first and norms.equal(torch.full((3,), 1e25))
