"""Recording at a size that is new: it asks neither the CPU nor JAX, gives the CPU's results, and keeps little."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu

import lazyxla
from benchmarks.small_models import MODELS
from lazyxla._frontend import inference, layout, planner, plans
from lazyxla._frontend.slot import slot_of
from lazyxla._ir import op
from lazyxla._tables import TABLE_LIMIT, WeakTable


@contextlib.contextmanager
def no_full_plans():
    with (
        mock.patch.object(inference, "infer", wraps=inference.infer) as dummy_runs,
        mock.patch.object(plans, "traced_op", wraps=plans.traced_op) as traces,
    ):
        yield
    assert [call.args[0] for call in dummy_runs.call_args_list + traces.call_args_list] == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["gpt2 prefill", "llama decoding", "bert", "convolutional", "graph network", "lstm"])
def test_a_model_at_a_third_size_needs_no_dummy_run_and_no_trace(name):
    if name.startswith(("gpt2", "llama", "bert")):
        pytest.importorskip("transformers")
    call = MODELS[name]()
    call(37), call(39)
    with no_full_plans():
        call(41)


def test_derived_ops_compile_to_the_cpus_values():
    def gradients(image, kernel, weight):
        # Only some gradients are wanted, so these ops leave out results.
        features = F.max_pool2d(F.conv2d(image, kernel), 2).flatten(2).mT
        rows = F.layer_norm(F.linear(features, weight), (6,))
        return torch.autograd.grad(torch.cat([rows, rows[:, -2:]], 1).topk(2).values.sum(), kernel)

    def inputs(size):
        return torch.randn(2, 7, size, 13), torch.randn(4, 7, 3, 3, requires_grad=True), torch.randn(6, 4)

    gradients(*(x.to("xla") for x in inputs(20)))
    with no_full_plans():
        matches_cpu(gradients, *inputs(26), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x.topk(5), (9, 7), (9, 4)),
        (lambda x: x @ x.new_ones(7, 2), (9, 7), (9, 4)),
        (lambda x: x.new_zeros(x.shape[1] - 5), (9, 7), (9, 3)),
        (lambda x: x.new_zeros(x.shape[1] ** 20, 11), (9, 2), (9, 8)),
        (lambda x: F.pad(x, (5, 5), mode="reflect"), (9, 7), (9, 4)),
        (lambda x: F.conv1d(x, x.new_ones(3, 9, 5)), (9, 7), (9, 4)),
        (lambda x: x[:1].expand_as(x)[None].baddbmm_(x.new_ones(1, 9, 4), x[None, :4]), (9, 3), (9, 50)),
        (lambda x: torch.arange(5, x.shape[1], device=x.device), (9, 7), (9, 3)),
    ],
)
def test_a_bad_size_raises_the_cpus_error_although_it_has_a_sibling(function, good, bad):
    function(torch.ones(good, device="xla"))
    with pytest.raises(RuntimeError) as on_cpu:
        function(torch.ones(bad))
    with pytest.raises(RuntimeError) as on_device:
        function(torch.ones(bad, device="xla"))
    assert str(on_device.value) == str(on_cpu.value)


def test_a_size_that_the_lowering_declines_still_falls_back():
    def enlarge(x):
        return F.interpolate(x, scale_factor=1.1)

    matches_cpu(enlarge, torch.randn(2, 3, 40))
    matches_cpu(enlarge, torch.randn(2, 3, 7), fallbacks=["aten::upsample_nearest1d"])


def test_tables_stay_bounded_over_many_sizes():
    for size in range(2, 2 + 3 * planner.MAX_PLANS // 2):
        torch.empty(size, 3, device="xla").neg()
    lazyxla.sync()
    gc.collect()
    assert sum(len(each.plans) for each in planner.Planner._all) <= planner.MAX_PLANS
    assert len(layout.LAYOUTS) <= TABLE_LIMIT
    first = op.Spec((1000, 3), torch.float32)
    assert op._interned.get(f"aten::neg{(first,)}{(first,)}") is None
    last = op.Spec((size, 3), torch.float32)
    assert op._interned.get(f"aten::neg{(last,)}{(last,)}") is not None


def test_an_op_with_no_declaration_keeps_few_traces(monkeypatch):
    monkeypatch.setattr(planner, "MAX_TRACED_PLANS", 3)
    for size in range(3, 10):
        torch.tril_indices(size, size, device="xla")
    tables = [each.plans for each in planner.Planner._all if each.op is torch.ops.aten.tril_indices.default]
    assert 0 < sum(map(len, tables)) <= 3


def test_a_weak_table_drops_its_dead_entries():
    class Value:
        pass

    table, kept = WeakTable(), Value()
    assert table.add("kept", kept) is table.add("kept", Value()) is kept
    for key in range(3 * TABLE_LIMIT):
        table.add(key, Value())
    assert len(table) <= TABLE_LIMIT
    assert (table.get("kept"), table.get(key)) == (kept, None)


def test_a_live_tensor_keeps_its_layout_when_the_table_is_emptied():
    weight = torch.ones(5, 3).to("xla")
    layout.LAYOUTS.clear()
    assert layout.layout_of(weight) is slot_of(weight).layout
    old = slot_of(weight).node
    weight.copy_(weight * 2)
    assert slot_of(weight).node.replaces is old
    assert lazyxla.to_cpu(weight).sum() == 30
