"""Sparse tensors have the CPU's layouts, entries and errors, and tables with sparse gradients train in one program."""

import copy
import io
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same_strides, counting, late_compiles, slow
from torch import nn, optim
from torch.utils._pytree import tree_leaves

import lazyxla

pytestmark = pytest.mark.filterwarnings("ignore:Sparse.* (beta state|implicitly disabled)")

#: Out of order, and with one position twice.
INDICES = torch.tensor([[2, 0, 2, 1, 0], [1, 3, 1, 0, 0]])


def operands(device):
    """All are made on the CPU, so that a case compiles only its own ops."""
    torch.manual_seed(0)
    values = torch.randn(5)
    raw = torch.sparse_coo_tensor(INDICES, values, (3, 4))
    other = torch.randn(3, 4).relu().to_sparse()
    made = {
        "indices": INDICES,
        "values": values,
        "raw": raw,
        "coo": raw.coalesce(),
        "csr": raw.coalesce().to_sparse_csr(),
        "csc": raw.coalesce().to_sparse_csc(),
        "other": other,
        "other_csr": other.to_sparse_csr(),
        "by_rows": torch.sparse_coo_tensor(INDICES[:1], torch.randn(5, 4), (3, 4)),
        "empty": torch.zeros(3, 4, layout=torch.sparse_coo),
        "dense": torch.randn(3, 4),
        "right": torch.randn(4, 2),
    }
    return SimpleNamespace(device=device, **{name: x.to(device, copy=True) for name, x in made.items()})


def agrees(case, fallbacks=()):
    want = tree_leaves(case(operands("cpu")))
    with counting() as cost:
        got = tree_leaves(case(operands("xla")))
        assert {x.device.type for x in got} == {"xla"}
        assert_same_strides(*([x for x in side if x.layout == torch.strided] for side in (got, want)))
        got = lazyxla.to_cpu(got)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert [x.is_coalesced() for x in got if x.is_sparse] == [x.is_coalesced() for x in want if x.is_sparse]
    assert set(cost.fallbacks) == set(fallbacks)


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return result, torch.autograd.grad(result.to_dense().square().sum(), inputs)


def reloaded(data, save=torch.save, **options):
    save(data, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def bags(t, table, weights=None, **options):
    offsets = torch.tensor([0, 2, 2, 5], device=t.device)
    return F.embedding_bag(t.indices[1], table, offsets, sparse=True, per_sample_weights=weights, **options)


CASES = {
    "build": lambda t: [
        torch.sparse_coo_tensor(t.indices, t.values),
        torch.sparse_coo_tensor([[0, 1]], [1.0, 2.0], (3,), device=t.device, check_invariants=True),
        torch.sparse_csr_tensor(t.csr.crow_indices(), t.csr.col_indices(), t.csr.values() * 2, (3, 4)),
        torch.zeros(2, 2, layout=torch.sparse_coo, device=t.device),
    ],
    "move": lambda t: [x.to("cpu", non_blocking=True).to(t.device, torch.float64) for x in (t.raw, t.csr, t.empty)],
    "files": lambda t: [
        reloaded([t.raw, t.coo, t.csr]),
        reloaded(t.coo.cpu(), map_location=t.device),
        reloaded(t.csc, lazyxla.save).to(t.device),
    ],
    "copies": lambda t: [copy.deepcopy([t.raw, t.coo]), ForkingPickler.loads(ForkingPickler.dumps([t.coo, t.csr]))],
    "to_dense": lambda t: [x.to_dense() for x in (t.raw, t.csr, t.by_rows, t.empty, t.raw.bool(), t.raw.long())],
    "coalesce": lambda t: [t.raw.coalesce(), t.by_rows.coalesce().values(), t.empty.coalesce().indices()],
    "from_dense": lambda t: [t.dense.relu().to_sparse(), t.dense.relu().to_sparse_csr()],
    "convert": lambda t: [t.coo.to_sparse_csr(), t.csr.to_sparse(), t.csr.to_sparse_csc(), t.csc.to_sparse_csr()],
    "transpose": lambda t: [t.raw.t(), t.coo.T, t.csr.t(), t.csc.t()],
    "add_to_dense": lambda t: [t.dense - t.raw, t.dense.add(t.by_rows, alpha=0.5), t.dense.double() + t.csr],
    "add": lambda t: [t.coo - t.other, (t.raw + t.coo).to_dense(), t.empty + t.raw, t.csr.add_(t.other_csr, alpha=2)],
    "scale": lambda t: [t.raw * 2, -t.raw / 2, t.coo.abs().sqrt(), t.csr * 2, t.raw * t.dense, t.raw.clone().zero_()],
    "shared_values": lambda t: [torch.sparse_coo_tensor(t.indices, t.values, (3, 4)).div_(2), t.values],
    "mask": lambda t: [t.dense.sparse_mask(t.raw), t.dense.sparse_mask(t.csr), t.other.sparse_mask(t.coo)],
    "products": lambda t: [
        [x @ t.right for x in (t.raw, t.csr, t.csc, t.empty)],
        [t.dense.T @ t.raw, F.linear(t.dense, t.csr), t.raw @ t.right[:, 0], t.csr @ t.right[:, 0]],
        torch.sparse.addmm(t.dense[:, :2], t.raw, t.right, beta=0.5, alpha=2),
        torch.addmm(t.right[0] * torch.nan, t.csr, t.right, beta=0),
    ],
    "gradients_of_coo_products": lambda t: with_gradients(torch.sparse.mm, t.coo, t.right),
    "gradients_of_csr_products": lambda t: with_gradients(torch.sparse.mm, t.csr, t.right),
    "embedding": lambda t: with_gradients(partial(F.embedding, t.indices, sparse=True, padding_idx=0), t.right),
    "weighted_bags": lambda t: with_gradients(partial(bags, t, mode="sum"), t.right, t.values),
}
SLOW_CASES = {
    "multiply": lambda t: [t.coo * t.other, t.raw * t.coo, t.coo * t.raw, t.csr * t.dense, t.csr * t.other_csr],
    "sum": lambda t: [t.raw.sum(), t.csr.sum(), torch.sparse.sum(t.raw, 0), t.csr.sum(1, keepdim=True), t.raw.norm()],
    "gradients_of_sums": lambda t: [
        with_gradients(partial(torch.sparse.sum, dim=dim), x) for x in (t.coo, t.by_rows.coalesce()) for dim in (0, 1)
    ],
    "gradients_of_values": lambda t: with_gradients(
        lambda values, right: torch.sparse_coo_tensor(t.indices, values, (3, 4)).to_sparse_csr() @ right,
        t.values,
        t.right,
    ),
    "reduced_products": lambda t: [
        with_gradients(lambda a, b, reduction=reduction: torch.sparse.mm(a, b, reduction), t.other_csr, t.right)
        for reduction in ("sum", "mean", "amax", "amin")
    ],
    "sampled_product": lambda t: torch.sparse.sampled_addmm(t.csr, t.dense[:, :2], t.right.T, beta=2, alpha=3),
    "means_of_bags": lambda t: with_gradients(partial(bags, t, padding_idx=1, include_last_offset=True), t.right),
    "join": lambda t: [torch.cat([t.raw, t.coo]), torch.stack([t.raw, t.coo]), t.raw.narrow_copy(0, 1, 2), t.csr[1]],
}


@pytest.mark.parametrize("name", [*CASES, *map(slow, SLOW_CASES)])
def test_op(name):
    agrees((CASES | SLOW_CASES)[name])


def test_other_sparse_ops_run_on_the_cpu():
    agrees(lambda t: torch.sparse.softmax(t.raw, 1), ["aten::_sparse_softmax"])
    agrees(lambda t: t.raw @ t.raw.t(), ["aten::_sparse_sparse_matmul"])
    agrees(lambda t: t.dense.to_sparse_bsr((1, 2)), ["aten::_to_sparse_bsr"])
    agrees(lambda t: torch.hspmm(t.raw, t.right, out=t.by_rows), ["aten::hspmm"])
    t = operands("xla")
    values = t.csr.values()
    assert t.csr.normal_(5, 0.01) is t.csr and values.cpu().min() > 4


def test_printing():
    def words(x):
        return str(x).replace("device='xla:0',", "").split()

    assert [words(x) for x in (operands("xla").raw, operands("xla").csr)] == [
        words(x) for x in (operands("cpu").raw, operands("cpu").csr)
    ]


MISTAKES = {
    "inner_sizes": lambda t: t.raw @ t.dense,
    "dtypes": lambda t: t.raw @ t.right.double(),
    "shapes": lambda t: t.dense[:2] + t.raw,
    "sparse_plus_dense": lambda t: t.raw + t.dense,
    "narrowing": lambda t: t.dense.long().add_(t.raw),
    "uncoalesced": lambda t: t.raw.indices(),
    "not_coalesced": lambda t: torch.sparse_coo_tensor(
        t.indices, t.values, (3, 4), is_coalesced=True, check_invariants=True
    ),
    "no_such_op": lambda t: t.raw.exp(),
    "invariants": lambda t: torch.sparse_coo_tensor(t.indices, t.values, (2, 2), check_invariants=True),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_the_cpus_error(name):
    errors = []
    for device in "cpu", "xla":
        with pytest.raises(RuntimeError) as caught:
            MISTAKES[name](operands(device))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_operands_must_share_the_device():
    t = operands("xla")
    for a, b in (t.raw, t.right.cpu()), (t.raw.cpu(), t.right):
        with pytest.raises(RuntimeError, match="same device"):
            a @ b


@pytest.mark.parametrize("column", [-1, 4])
def test_an_index_out_of_range_raises_at_a_read(column):
    x = torch.sparse_coo_tensor([[0], [column]], [1.0], (3, 4), device="xla")
    with pytest.raises(IndexError, match=f"index {column} is out of bounds"):
        x.to_dense().cpu()


def test_invariants_can_be_checked_everywhere():
    def case(t):
        built = torch.sparse_coo_tensor(t.coo.indices(), t.coo.values(), (3, 4), is_coalesced=True)
        return built, with_gradients(lambda x: x.values(), t.coo)[1][0].to_dense()

    with torch.sparse.check_sparse_tensor_invariants():
        agrees(case, ["aten::_validate_compressed_sparse_indices"])  # For the operands in CSR and CSC.


def test_dynamic_sizes_are_read():
    def case(t):
        indices = lazyxla.bounded(INDICES, 1, 8) if t.device == "xla" else INDICES
        return t.dense.relu().to_sparse(), with_gradients(partial(F.embedding, indices, sparse=True), t.right)

    with lazyxla.dynamic_shapes():
        agrees(case)


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1),
    "sparse_adam": partial(optim.SparseAdam, lr=0.1, maximize=True),
}


class Training:
    """A table and, if the optimizer takes dense gradients too, a weight. Each batch has other distinct rows."""

    def __init__(self, device, name, kind=nn.Embedding, scaler=False, **options):
        torch.manual_seed(0)
        self.table, self.weight = kind(30, 3, sparse=True, **options).to(device), torch.randn(3).to(device)
        dense = [] if name == "sparse_adam" else [self.weight.requires_grad_()]
        self.optimizer = OPTIMIZERS[name]([self.table.weight, *dense])
        self.scaler, self.device = torch.amp.GradScaler(device, enabled=scaler), device

    def step(self, number, batches=1, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)
        for ids in torch.randint(30, (batches, 4, 5), generator=torch.Generator().manual_seed(number)):
            self.scaler.scale((self.table(ids.to(self.device)) * self.weight).tanh().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state(self):
        kept = tree_leaves(self.optimizer.state_dict()["state"])
        tensors = [self.table.weight, self.table.weight.grad, self.weight, *filter(torch.is_tensor, kept)]
        return [x.layout for x in tensors], [x.detach().cpu().to_dense() for x in tensors]


def trains_alike(cpu, xla, steps, **options):
    for number in steps:
        cpu.step(number, **options)
        xla.step(number, **options)
    (layouts, got), (wanted_layouts, want) = xla.state(), cpu.state()
    assert layouts == wanted_layouts
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sgd", nn.EmbeddingBag),
        ("momentum", nn.Embedding),
        ("adagrad", nn.EmbeddingBag),
        ("sparse_adam", nn.Embedding),
        slow("nesterov", nn.Embedding),
    ],
)
def test_a_table_trains_in_one_program_a_step(name, kind):
    cpu, xla = (Training(device, name, kind) for device in ("cpu", "xla"))
    trains_alike(cpu, xla, range(2))
    with counting() as cost:
        trains_alike(cpu, xla, range(2, 10))
    assert (cost.compiles, cost.executions, cost.fallbacks) == (0, 8, {})


@pytest.mark.parametrize("name", ["adagrad", slow("sgd"), slow("momentum"), slow("sparse_adam")])
def test_gradients_accumulate_and_training_resumes(name):
    cpu, xla = (Training(device, name) for device in ("cpu", "xla"))
    trains_alike(cpu, xla, range(2), batches=2, set_to_none=False)
    xla.optimizer.load_state_dict(reloaded(cpu.optimizer.state_dict()))
    trains_alike(cpu, xla, range(2, 3), batches=2, set_to_none=False)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"padding_idx": 3}, {"scaler": True}], ids=["padding_idx", "scaler"])
def test_a_step_that_reads_a_count_stops_compiling(options):
    cpu, xla = (Training(device, "adagrad", **options) for device in ("cpu", "xla"))
    assert late_compiles(lambda number: trains_alike(cpu, xla, [number]), steps=24, warm_up=16) == 0


def test_a_bad_index_leaves_the_table_and_its_state():
    training = Training("xla", "adagrad")
    training.step(0)
    before = training.state()[1]
    training.optimizer.zero_grad()
    training.table(torch.tensor([1, 30]).to("xla")).sum().backward()
    with pytest.raises(IndexError, match="index 30"):
        training.optimizer.step()
        lazyxla.sync(wait=True)
    state = training.optimizer.state[training.table.weight]
    torch.testing.assert_close(
        [training.table.weight.cpu(), state["step"], state["sum"].cpu()], [before[0], *before[3:5]]
    )


def test_adam_refuses_a_sparse_gradient():
    table = nn.Embedding(4, 2, sparse=True).to("xla")
    table(INDICES.to("xla")).sum().backward()
    with pytest.raises(RuntimeError, match="consider SparseAdam"):
        optim.Adam(table.parameters()).step()


@pytest.mark.parametrize("layout", [torch.sparse_csr, slow(torch.sparse_coo)])
def test_a_graph_network_stops_compiling_as_its_edges_change(layout):
    def run(device):
        torch.manual_seed(0)
        layer, features = nn.Linear(4, 4).to(device), torch.randn(12, 4).to(device)
        optimizer = optim.SGD(layer.parameters(), 0.1)

        def step(number):
            edges = torch.randperm(144) < 40 - number
            adjacency = (torch.rand(144) * edges).view(12, 12).to_sparse(layout=layout).to(device)
            optimizer.zero_grad()
            torch.sparse.mm(adjacency, layer(features)).tanh().sum().backward()
            optimizer.step()

        return late_compiles(step), layer.weight.detach().cpu()

    with counting() as cost:
        torch.testing.assert_close(run("xla"), run("cpu"))
    assert (cost.executions, cost.fallbacks) == (10, {})


@pytest.mark.filterwarnings("ignore:.*sparse tensor")
def test_a_captured_step_with_a_sparse_gradient_runs_as_python():
    cpu, xla = (Training(device, "sgd") for device in ("cpu", "xla"))

    def step(training, ids):
        training.optimizer.zero_grad()
        training.table(ids).square().sum().backward()
        training.optimizer.step()

    captured = lazyxla.capture(step)
    for ids in torch.randint(30, (4, 5)):
        step(cpu, ids)
        captured(xla, ids.to("xla"))
    torch.testing.assert_close(xla.state()[1], cpu.state()[1])


def test_a_captured_step_follows_a_sparse_tensor_that_is_changed_in_place():
    adjacency, x = torch.eye(3).to_sparse().to("xla"), torch.ones(3, 1).to("xla")
    captured = lazyxla.capture(lambda x: (adjacency @ x).sum())
    with counting() as cost:
        before = [captured(x).item() for _ in range(6)]
        adjacency.mul_(2)
        assert (before, captured(x).item()) == ([3] * 6, 6)
    assert cost.counters["CaptureReplay"] > 0


def test_an_infinity_that_loses_a_minimum_leaves_the_gradient_finite():
    def gradient(device):
        a = torch.tensor([[1.0, 2.0]]).to_sparse_csr().to(device).requires_grad_()
        torch.sparse.mm(a, torch.tensor([[4.0], [torch.inf]]).to(device), "amin").sum().backward()
        return a.grad.values().cpu()

    torch.testing.assert_close(gradient("xla"), gradient("cpu"))
