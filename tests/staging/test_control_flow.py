"""Loops and branches in the program give what Python's own give."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from harness import counting, late_compiles, matches_cpu
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch.utils.checkpoint import checkpoint

import lazyxla
from torch_xla.experimental.assume_pure import assume_pure
from torch_xla.experimental.fori_loop import fori_loop
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers


def in_the_program(function, *args, op):
    with counting() as cost:
        matches_cpu(function, *args)
    assert cost.executions == 1
    assert op in str(torch_graph(function, *args))


def torch_graph(function, *args):
    from torch_xla import _XLAC

    moved = [x.detach().to("xla").requires_grad_(x.requires_grad) for x in args]
    return _XLAC._get_xla_tensors_text([x for x in torch.utils._pytree.tree_leaves(function(*moved)) if x is not None])


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_scan_takes_trees_and_passes_gradients_to_tensors_from_outside():
    def run(init, xs, weight, unused):
        doubled = weight * 2

        def body(carry, x):
            h = (carry["h"] @ doubled + x[0] * weight.sum()).tanh()
            return {"h": h, "n": carry["n"] + x[1]}, (h.sum(), None)

        counts = torch.arange(5, device=xs.device)
        carry, (ys, _) = scan(body, {"h": init, "n": counts[0]}, (xs, counts, unused))
        grads = torch.autograd.grad(carry["h"].sum() + ys.square().sum(), [init, xs, weight, unused], allow_unused=True)
        assert grads[3] is None
        return carry, ys, grads[:3]

    in_the_program(run, leaf(2, 3), leaf(5, 2, 3), leaf(3, 3), leaf(5), op="xla::scan_backward")


def layers(count):
    return nn.ModuleList(
        nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh()) for _ in range(count)
    )


@pytest.mark.parametrize("pure", [False, True])
def test_scan_layers_trains_as_a_loop_does_with_dropout_and_running_statistics(pure):
    start, batches = layers(3), torch.randn(4, 6, 4)

    def train(apply):
        torch.manual_seed(0)
        model = copy.deepcopy(start).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches:
            with counting() as cost:
                optimizer.zero_grad()
                apply(model, x.to("xla")).square().mean().backward()
                optimizer.step()
        assert (cost.compiles, cost.executions) == (0, 1) and "ControlFlowOpByOp" not in cost.counters
        return lazyxla.to_cpu(model.state_dict())

    looped = train(lambda model, x: functools.reduce(lambda h, layer: layer(h), model, x))
    torch.testing.assert_close(train(lambda model, x: scan_layers(model, x, is_layer_pure=pure)), looped)


def test_a_scan_has_one_copy_of_its_body():
    import torch_xla.core.xla_model as xm

    def products(count):
        return xm.get_stablehlo([scan_layers(layers(count).to("xla"), torch.ones(2, 4, device="xla"))]).count("@tanh")

    assert products(2) == products(12) > 0


def test_scans_nest_and_a_changing_float_does_not_compile():
    def run(xs, weight, factor=0.5):
        def row(total, x):
            return scan(lambda inner, y: (inner * factor + y * weight, inner), total, x)

        total, ys = scan(row, xs[0, 0], xs)
        return total, torch.autograd.grad(total + ys.sum(), [xs, weight])

    in_the_program(run, leaf(3, 4), leaf(), op="xla::scan")
    xs, weight = (x.to("xla").requires_grad_() for x in (torch.randn(3, 4), torch.randn(())))
    assert late_compiles(lambda step: run(xs, weight, step + 0.3)[0].item()) == 0


def test_a_body_that_reads_or_writes_outside_runs_as_python():
    def run(xs):
        seen = torch.zeros((), device=xs.device)
        first = scan(lambda total, x: (total + x.item(), total), xs[0], xs)
        return first, scan(lambda total, x: (total + seen.add_(x), None), xs[0], xs)[0], seen

    matches_cpu(run, torch.randn(4))


def test_bad_arguments_and_values_raise():
    x = torch.zeros(3, device="xla")
    with pytest.raises(ValueError, match="share a first dimension"):
        scan(lambda carry, row: (carry, None), x, (x, x[:2]))
    with pytest.raises(ValueError, match="layer 1 differs"):
        scan_layers([nn.Linear(3, 3), nn.Linear(3, 2)], x)
    rows = torch.tensor([[0], [7], [1]]).to("xla")
    with pytest.raises(IndexError):
        scan(lambda total, index: (total + F.embedding(index, x[:, None]).sum(), None), x[0], rows)[0].item()


def test_a_tensor_that_escapes_from_a_body_raises_and_harms_nothing():
    escaped, xs = [], torch.ones(3, device="xla")
    total, _ = scan(lambda carry, x: (escaped.append(x * 2) or carry + x, None), xs[0], xs)
    lazyxla.sync()
    assert total.item() == 4
    with pytest.raises(RuntimeError, match="escaped"):
        escaped[0].item()


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_does_not_read_its_predicate(sign):
    def run(x, weight):
        y = torch.cond(x.sum() > 0, lambda x: (x * weight).sin(), lambda x: x.cos(), (x,))
        grads = torch.autograd.grad(y.sum(), [x, weight], materialize_grads=True)
        return y, grads

    in_the_program(run, (sign * torch.rand(3).double()).requires_grad_(), leaf(3), op="xla::cond")


def test_only_the_branch_that_is_taken_can_fail():
    table, index = torch.ones(2, 1, device="xla"), torch.tensor([5]).to("xla")

    def look_up(limit):
        return torch.cond(index[0] < limit, lambda: F.embedding(index, table).sum(), lambda: table.sum(), ()).item()

    assert look_up(2) == 2
    with pytest.raises(IndexError):
        look_up(9)


def test_while_and_fori_loops():
    def run(count, x, weight):
        doubled = while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, (x @ weight).tanh()), (count, x))
        return tuple(doubled)

    in_the_program(run, torch.tensor(5), torch.randn(2, 2), torch.randn(2, 2), op="xla::while_loop")
    left, total = fori_loop(torch.tensor(2).to("xla"), 7, lambda x: x + 2, torch.tensor(1.0).to("xla"))
    assert (left.item(), total.item()) == (0, 11)
    x = torch.ones((), device="xla", requires_grad=True)
    assert torch.autograd.grad(fori_loop(0, 3, lambda x: x * 2, x)[1], x)[0].item() == 8


def test_assume_pure_runs_the_python_once_and_sees_new_weights():
    calls, start = [], nn.Linear(3, 3)

    def train(wrap):
        model = copy.deepcopy(start).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss = wrap(lambda x, scale: calls.append(1) or {"loss": model(x).square().sum() * scale})
        for _ in range(4):
            optimizer.zero_grad()
            loss(torch.ones(2, 3, device="xla"), scale=0.5)["loss"].backward()
            optimizer.step()
        return model.weight.cpu()

    got = train(assume_pure)
    assert len(calls) == 1
    torch.testing.assert_close(got, train(lambda function: function))


class Scale(nn.Module):
    def __init__(self, factor, power):
        super().__init__()
        self.weight, self.power, self.index = nn.Parameter(torch.tensor(factor)), power, factor
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return (x * self.weight).sin() ** self.power


class Recomputed(nn.Linear):
    is_reentrant = False

    def forward(self, x):
        return checkpoint(lambda x: nn.Linear.forward(self, x).sin(), x, use_reentrant=self.is_reentrant)


class Reentrant(Recomputed):
    is_reentrant = True


@pytest.mark.parametrize(
    ("build", "is_traced"),
    [
        (lambda at: Scale(at + 2.0, 2), True),
        (lambda at: Scale(at + 2.0, at + 1), False),
        (lambda at: Recomputed(2, 2), True),
        (lambda at: Reentrant(2, 2), False),
    ],
)
def test_layers_with_checkpoints_rebound_buffers_and_attributes_of_their_own(build, is_traced):
    start = nn.ModuleList(map(build, range(3)))

    def run(x):
        model = copy.deepcopy(start).to(x.device)
        scan_layers(model, x).sum().backward()
        return x.grad, [parameter.grad for parameter in model.parameters()], model.state_dict()

    with counting() as cost:
        matches_cpu(run, torch.randn(2, requires_grad=True))
    assert ("ControlFlowOpByOp" not in cost.counters) == is_traced


def test_effects_on_gradients_the_cpu_and_empty_tensors_happen_in_every_pass():
    def run(xs, weight):
        torch.manual_seed(0)
        count, last = torch.zeros(()), torch.empty((), device=xs.device)
        effects = [lambda x: (weight * x).backward(), lambda x: count.add_(1), last.copy_]
        for effect in effects:
            scan(lambda carry, x, effect=effect: (effect(x), (carry, None))[1], xs[0], xs)
        noise = scan(lambda carry, x: (carry, x * torch.randn(()).to(x.device)), xs[0], xs)[1]
        return weight.grad, count.to(xs.device), last, noise

    matches_cpu(run, torch.randn(3).double(), leaf())


def test_assume_pure_sees_a_replaced_parameter_and_a_new_mode():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1)).to("xla"), torch.ones(2, device="xla")
    pure = assume_pure(model.forward)
    assert pure(x).tolist() == [0, 0]
    model.eval()
    for _ in range(2):
        torch.testing.assert_close(pure(x).cpu(), model(x).cpu())
        model[0].bias = nn.Parameter(x * 5)
