"""Seeded samples of PyTorch's own databases of ops, modules and optimizers. `python -m sweep` runs all the ops."""

import copy
import random

import pytest
import torch
from harness import slow
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves

import lazyxla
from lazyxla import _torch_private
from lazyxla._frontend.op_rules import DEVICE_KEY, rule_of
from lazyxla._lowering import schemas
from sweep import entries, judge, modes, resizing, table

CASES_FOR_A_ROW = 4


# The rows of changing sizes are sampled in tests/padding.
@pytest.mark.parametrize(("mode", "dtype"), [row for row in table.ROWS if row[0] not in resizing.MODES])
def test_sample_of_ops(mode, dtype):
    names = sorted(set(entries.ENTRIES) - {"chalf"})  # XLA has no complex32.
    random.Random(f"{mode} {dtype}").shuffle(names)
    outcomes = {}
    while len(outcomes) < CASES_FOR_A_ROW:
        name = names.pop()
        if (outcome := entries.run(entries.Case(name, mode, dtype))).verdict != "skipped":
            outcomes[name] = outcome
    assert all(outcome.verdict in ("device", "slow") for outcome in outcomes.values()), outcomes
    assert sum(outcome.verdict == "device" for outcome in outcomes.values()) >= CASES_FOR_A_ROW / 2, outcomes


def assert_same(got, want, in_float64):
    got = lazyxla.to_cpu(got)
    judge.same_types(got, want)
    judge.same_values(got, want, in_float64)


#: A lazy module draws its weights on the device where it first runs.
MODULES = [info for info in module_db if not info.is_lazy]
CHOSEN = random.Random(0).sample(MODULES, 30)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("info", [*CHOSEN[:5], *map(slow, CHOSEN[5:])], ids=lambda info: info.name)
def test_sample_of_modules(info):
    inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
    chosen = random.Random(0).choice([each for each in inputs if each.forward_input is not None])
    original = info.module_cls(*chosen.constructor_input.args, **chosen.constructor_input.kwargs)

    def run(device, dtype=torch.float32):
        def move(x):
            moved = x.detach().to(device, dtype if x.is_floating_point() else None, copy=True)
            return moved.requires_grad_(x.requires_grad)

        module = copy.deepcopy(original).to(device, dtype)
        given = (chosen.forward_input.args, chosen.forward_input.kwargs)
        args, kwargs = _torch_private.tree_map_only(torch.Tensor, move, given)
        results = module(*args, **kwargs)
        gradients = modes.backward(results, (args, kwargs, list(module.parameters())))
        return tree_leaves((results, gradients, list(module.buffers())))

    draws = lazyxla.metrics.counters().get("RandomDraw")
    got = run("xla")
    if lazyxla.metrics.counters().get("RandomDraw") != draws:
        original.eval()
        got = run("xla")
    assert_same(got, run("cpu"), lambda: run("cpu", torch.float64))


def test_lazy_module_moves_before_its_first_call():
    assert torch.nn.LazyLinear(3).to("xla")(torch.ones(2, 4, device="xla")).shape == (2, 3)


@pytest.mark.parametrize(
    "info", [info for info in optim_db if not info.only_supports_sparse_grads], ids=lambda info: info.name
)
def test_sample_of_optimizers(info):
    options = random.Random(0).choice(info.optim_inputs_func(device="cpu")).kwargs
    start, target = torch.randn(2, 4, 3)

    def run(device, dtype=torch.float32):
        weight = start.to(device, dtype, copy=True).requires_grad_()
        optimizer = info.optim_cls([weight], **copy.deepcopy(options))

        def closure():
            optimizer.zero_grad()
            loss = (weight - target.to(weight)).square().mean()
            if options.get("maximize"):
                loss = -loss  # Or there is no optimum, and a line search runs off to infinity.
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return weight.detach()

    assert_same(run("xla"), run("cpu"), lambda: run("cpu", torch.float64))


def test_every_core_op_is_on_the_device():
    # PyTorch's own kernels for these look only at metadata, or call other ops.
    engine = {"sym_numel", "sym_size.int", "sym_storage_offset", "sym_stride.int", "sym_is_contiguous", "copy"}
    missing = set()
    for name in _torch_private.all_op_names():
        if not name.startswith("aten::") or torch.Tag.core not in (op := _torch_private.find_op(name)).tags:
            continue
        if not (DEVICE_KEY in rule_of(name).kernels or op.is_view or schemas.decomposes_above_autograd(name)):
            missing.add(name.removeprefix("aten::"))
    assert missing <= engine


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: torch.nested.nested_tensor(list(x.cpu())).to("xla"),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.quantize_per_tensor(x.cpu(), 0.1, 0, torch.qint8).to("xla"),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    ],
)
def test_other_kinds_of_tensor_are_refused(attempt):
    with pytest.raises(RuntimeError, match="holds only dense and sparse tensors"):
        attempt(torch.eye(2, device="xla"))
