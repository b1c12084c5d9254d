"""Sizes from data with the switch off: one read, and then plain integers."""

import io

import pytest
import torch
import torch.nn.functional as F
from harness import counting, matches_cpu, recorded_ops

import lazyxla

X = torch.tensor([[1.0, 0, 2], [-1, 4, 0], [1, 0, 2], [1, torch.inf, 2]])
COUNTS = torch.tensor([2, 0, 3, 3, 1, 0])


def assigned(x):
    y, keep = x.clone(), x[:, 0] > 0
    y[keep] = x[keep] * 2
    return y


def with_gradient(function):
    def run(x):
        y = function(x.requires_grad_())
        return y, torch.autograd.grad(y, x, y)

    return run


CASES = {
    "nonzero": (X, lambda x: [x.nonzero(), x.argwhere(), *torch.where(x), torch.nonzero(x, out=x.new_empty(0).long())]),
    "nothing": (X, lambda x: x[x > torch.inf]),
    "index": (X, with_gradient(lambda x: x[:, x[0] > 0])),
    "index out": (X, lambda x: torch.ops.aten.index.Tensor_out(x, [x > 0], out=x.new_empty(0))),
    "assignment": (X, with_gradient(assigned)),
    "masked_select": (X, with_gradient(lambda x: x.T.masked_select(x[:, 0] > 0))),
    "masked_select out": (X, lambda x: torch.masked_select(x, x > 0, out=x.new_empty(0))),
    "unique": (X, lambda x: x.T.unique(return_inverse=True, return_counts=True)),
    "unique number": (X[0, 0], lambda x: x.unique(return_inverse=True)),
    "unique unsigned": (COUNTS.to(torch.uint16), torch.unique),
    "unique columns": (torch.randint(2, (5, 24)), lambda x: x.unique(dim=1, return_inverse=True, return_counts=True)),
    "unique_consecutive": (COUNTS, lambda x: x.unique_consecutive(return_inverse=True, return_counts=True)),
    "bincount": (COUNTS.byte(), lambda x: [x.bincount(), x.bincount(x / 2, minlength=7), x.bincount(x)]),
    "repeat_interleave": (COUNTS.int(), lambda x: [torch.repeat_interleave(x), (x / 2).repeat_interleave(x)]),
    "one_hot": (COUNTS, F.one_hot),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_stays_on_the_device_and_reads_one_size(name):
    x, function = CASES[name]
    with counting() as cost:
        matches_cpu(function, x)
    assert cost.counters["SizeRead"] == 1 and "aten::_local_scalar_dense" not in cost.counters


def test_an_empty_tensor_needs_no_read():
    def run(x):
        return x.nonzero(), x[x > 0], x.unique(return_counts=True), x.bincount(minlength=2), x.repeat_interleave(x)

    with counting() as cost:
        matches_cpu(run, COUNTS[:0])
    assert "SizeRead" not in cost.counters


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.bincount(minlength=-1),
        lambda x: (-x).bincount(),
        lambda x: x.bincount(x[1:]),
        lambda x: x.float().bincount(),
        lambda x: torch.repeat_interleave(-x),
        lambda x: torch.repeat_interleave(x.float()),
        lambda x: F.one_hot(-x),
        lambda x: x.masked_select(x),
        lambda x: x.masked_select(x[1:] > 0),
        lambda x: torch.nonzero(x, out=x.float()),
        lambda x: x.unique(dim=1),
        lambda x: x.cfloat().unique(),
    ],
)
def test_errors_are_the_cpus(call):
    errors = []
    for device in "cpu", "xla":
        with pytest.raises((RuntimeError, IndexError)) as error:
            call(COUNTS.to(device))
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


def test_each_row_of_a_mask_is_counted_once_until_the_mask_is_written():
    x = X.to("xla").requires_grad_()
    keep = x > 0
    with counting() as cost:
        sum(x[row][keep[row]].sum() for row in (0, 1, 0)).backward()
    assert cost.counters["SizeRead"] == 2
    keep[0, 1] = True
    assert x[0][keep[0]].tolist() == [1, 0, 2]


def test_the_ops_do_not_depend_on_the_data():
    def ops(values):
        x = torch.tensor(values).to("xla")
        keep, weights = (x > 1).cpu().to("xla"), torch.ones(len(x)).to("xla").requires_grad_()
        loss = weights[keep].sum() + weights.masked_select(keep).sum() + weights.repeat_interleave(x).sum()
        return recorded_ops(*torch.autograd.grad(loss, weights), loss, x.bincount(), F.one_hot(x), keep.nonzero())

    assert ops([2, 0, 3]) == ops([5, 2, 2, 0, 1, 9, 4])


def test_a_full_graph_refuses_a_count_that_needs_a_program():
    x, keep = X.to("xla"), (X > 0).to("xla")
    assert lazyxla.compile(lambda: x[keep].sum(), full_graph=True)().item() == torch.inf
    with pytest.raises(RuntimeError, match=r"nonzero depends on the data.*full_graph=True.*dynamic_shapes"):
        lazyxla.compile(lambda: x[x > 0], full_graph=True)()


def test_a_function_is_not_traced_even_with_a_known_count():
    x, keep = X.to("xla"), (X > 0).to("xla")
    assert len(x[keep]) == 8
    with counting() as cost, lazyxla.explain(text := io.StringIO()):
        assert len(lazyxla.assume_pure(lambda x: x[keep])(x)) == 8
    assert cost.counters["ControlFlowOpByOp"] == 1 and "nonzero depends on the data" in text.getvalue()


@pytest.mark.parametrize(
    ("slow", "remedy", "fast"),
    [
        (torch.bincount, "histc", lambda x: x.histc(4, 0, 3)),
        (torch.repeat_interleave, "output_size", lambda x: torch.repeat_interleave(x, output_size=9)),
        (F.one_hot, "num_classes", lambda x: F.one_hot(x, num_classes=4)),
    ],
)
def test_the_remedy_removes_the_read(slow, remedy, fast):
    for function in slow, fast:
        with lazyxla.explain(text := io.StringIO()):
            function(COUNTS.to("xla"))
        assert (remedy in text.getvalue()) == ("was read back" in text.getvalue()) == (function is slow)
