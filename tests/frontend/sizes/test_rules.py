"""Ops on dynamic tensors give the CPU's values and gradients without a read, whatever the padding holds."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from frontend.sizes.helpers import matches_cpu_lazily, selected
from harness import counting, matches_cpu
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lazyxla


class Through:
    """A module as a function, whose parameters' gradients are compared too."""

    def __init__(self, make, call=lambda module, x: module(x)):
        self.make, self.call = make, call

    def __call__(self, x):
        self.module = self.make().to(x.device)
        return [self.call(self.module, x), *self.module.buffers()]

    def leaves(self):
        return list(self.module.parameters())


def written_through_views(x):
    x = x * 1
    x[:, 1].mul_(2)
    x.transpose(0, 1)[0].add_(x.sum(1))
    x[1:].sub_(1)
    x[x > 0.5] = -1.0
    x[x < -1.5] *= 2
    return x


def places(x, dim=0):
    return x.detach().argsort(dim)


def classes(x):
    return x.detach().argmin(1)


CASES = {
    "pointwise": lambda x: [x.exp() * x[:, :1] + x.sum(0), x.double().relu(), torch.where(x > 0, x, 2), x.long() // 1],
    "views": lambda x: [x.t().reshape(-1), x[1:, ::2], x.unsqueeze(1).expand(-1, 2, -1).flatten(0, 1), *x.chunk(2, 1)],
    "elements": lambda x: [x[0], x[-1], x[:, 2], x.flip(0), x.roll(2, 0), x.repeat(2, 1), F.pad(x, (1, 0, 2, 1))],
    "writes": written_through_views,
    "sums": lambda x: [x.sum(), x.mean(0), x.var(0), x.std(), x.norm(), x.logsumexp(0), x.norm(1, 0), x.var(1)],
    "extremes": lambda x: [x.max(), *x.min(0), x.amax(0), x.argmax(), x.t().argmin(), (x > 0).all(0), (x > 9).any()],
    "softmax": lambda x: [x.softmax(0), x.log_softmax(0), x.softmax(1), F.normalize(x, dim=0)],
    "scans": lambda x: [x.cumsum(0), x.cumsum(1), *x.cummax(0), x.logcumsumexp(0), x.detach().cumprod(0)],
    "products": lambda x: [x.t() @ x, x @ x.t(), x[:, 0] @ x, x[:, 0] @ x[:, 1], torch.einsum("ij,ik->jk", x, x)],
    "joins": lambda x: [
        torch.cat([x, x[:2] * 2, x]),
        torch.cat([x, x], 1),
        torch.stack([x, -x], 1),
        torch.stack([x, x]),
    ],
    "gathers": lambda x: [x[places(x)[:, 0]], x.gather(0, places(x)), x.index_select(0, places(x)[1:, 1]), x[x > 0]],
    "scatters": lambda x: [
        x.scatter(0, places(x), x * 2),
        x.scatter_add(1, places(x, 1), x),
        x.new_zeros(4, 4).index_add(0, classes(x), x),
        x.index_put((places(x)[:, 0],), x * 3),
    ],
    "selections": lambda x: [x.masked_select(x > 0), x.masked_scatter(x > 0, x * 2), *torch.where(x > 0), x.argwhere()],
    "unique": lambda x: [
        *x.long().unique(return_inverse=True, return_counts=True),
        *x.long().unique_consecutive(return_counts=True),
        *(x > 0).long().unique(dim=0, return_inverse=True),
        (x > 0).repeat(1, 3)[:, 1:6].unique(dim=0),
    ],
    "sorting": lambda x: [*x.sort(0), *x.sort(0, descending=True), *x.topk(2, 0), *x.topk(2, 1, largest=False)],
    "losses": lambda x: [
        F.mse_loss(x, x.detach() * 2),
        F.l1_loss(x, x.detach() * 3, reduction="sum"),
        F.smooth_l1_loss(x, -x.detach()),
        F.binary_cross_entropy(x.sigmoid(), (x > 0).float()),
        F.binary_cross_entropy_with_logits(x, (x < 0).float()),
        F.cross_entropy(x, classes(x), label_smoothing=0.1),
        F.cross_entropy(x, x.detach().softmax(1)),
        F.kl_div(x.log_softmax(1), (-x).detach().softmax(1), reduction="batchmean"),
    ],
    "dropout": lambda x: (F.dropout(x.detach().abs() + 1, 1e-12) > 0).sum(),
    "embedding": Through(lambda: nn.Embedding(4, 3), lambda module, x: module(classes(x)) * x[:, :3]),
    "layer norm": Through(lambda: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU())),
    "batch norm": Through(lambda: nn.BatchNorm1d(4)),
    "convolution": Through(
        lambda: nn.Sequential(
            nn.Conv2d(1, 4, 2, padding=1),
            nn.Tanh(),
            nn.BatchNorm2d(4),
            nn.GroupNorm(2, 4),
            nn.MaxPool2d(2),
            nn.Flatten(),
        ),
        lambda module, x: module(x.view(-1, 1, 2, 2)),
    ),
}


def cases(table):
    reads = pytest.mark.xfail(torch.__version__ < "2.12", reason="this torch's C++ needs the exact size")
    return [pytest.param(name, marks=reads) if name in ("losses", "math attention") else name for name in table]


#: A dynamic `nonzero` lays its result out by rows, and the CPU's by columns. So do `where` and `argwhere`.
OTHER_STRIDES = {"selections": (2, 3, 4)}


@pytest.mark.parametrize("name", cases(CASES))
def test_rules_read_nothing(name):
    matches_cpu_lazily(CASES[name], torch.randn(5, 4) * 2, other_strides=OTHER_STRIDES.get(name, ()))


TWO_DYNAMIC = {
    "merging": lambda x: [
        x.flatten(0, 1).cumsum(0),
        x.transpose(0, 1).reshape(-1, 8).view(x.shape),
        x[:, -1],
        x[:, 1:],
    ],
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x.unflatten(2, (2, 4)).transpose(1, 2)] * 3, is_causal=True
    ),
    "math attention": lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=x @ x.mT > -99),
    "attention with dynamic heads": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "encoder": Through(lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)),
}


@pytest.mark.parametrize("shape", [(3, 5, 8), (1, 1, 8)])
@pytest.mark.parametrize("name", cases(TWO_DYNAMIC))
def test_two_dynamic_dimensions(name, shape):
    matches_cpu_lazily(TWO_DYNAMIC[name], torch.randn(shape), dims=(0, 1))


LINKS = [
    torch.tanh,
    lambda x: x.t(),
    lambda x: x.softmax(0),
    lambda x: x.cumsum(1),
    lambda x: x - x.sum(0, keepdim=True) / 8,
    lambda x: x @ x.t() @ x / 8,
    lambda x: torch.cat([x, x * 0.5]),
    lambda x: x[x.sum(1) > 0.123],
    lambda x: x[1:],
    lambda x: x[:, ::2],
    lambda x: x.reshape(x.shape[1], x.shape[0]),
    lambda x: x.flip(1),
    lambda x: (x + torch.arange(x.shape[0], device=x.device).unsqueeze(1) * 10).sort(0, descending=True)[0] / 10,
    lambda x: x.clone().masked_fill_(x < -0.321, 0.5),
    lambda x: x.unsqueeze(0).expand(2, -1, -1).flatten(0, 1),
]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(LINKS), min_size=2, max_size=5), st.integers(0, 4), st.sampled_from([(0,), (1,), (0, 1)])
)
def test_random_chains_match_the_cpu(links, rows, dims):
    def chain(x):
        for link in links:
            x = link(x)
        return x

    matches_cpu_lazily(chain, torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows)), dims)


def test_a_selection_of_one_row_broadcasts():
    def run(device):
        row, table = (selected(torch.ones(n, 2), device).requires_grad_() for n in (1, 5))
        total = (row + 2) * table
        return total, torch.autograd.grad(total.sum(), (row, table))

    matches_cpu(run)


def test_an_op_without_a_rule_runs_on_the_exact_shape_with_its_gradient():
    def run(device):
        torch.manual_seed(0)
        lstm, x = nn.LSTM(6, 3, batch_first=True).to(device), selected(torch.randn(4, 2, 3), device).requires_grad_()
        out, _ = lstm(F.interpolate(x, scale_factor=2, mode="linear"))
        return out, torch.autograd.grad(out.sum() + torch.block_diag(x[:, 0], x[:, 1]).sum(), x)

    with counting() as cost:
        matches_cpu(run, rtol=1e-4, atol=1e-4)
    assert any(name.startswith("ExactShape::") for name in cost.counters)


def test_dynamic_tensors_copy_print_and_rebind_like_any():
    def run(device):
        x = selected(torch.arange(6.0).view(3, 2), device)
        copies = copy.deepcopy(x), pickle.loads(pickle.dumps(x))
        other, rows = torch.zeros(1, device=device), list(x)
        other.data = x
        other.add_(1)
        rows[1].neg_()
        other.unsqueeze_(0).unsqueeze_(2).squeeze_(0).transpose_(0, 1)
        return (
            copies,
            other,
            x.clone().resize_(4),
            x.view(torch.int32),
            torch.zeros(2, device=device).set_(x),
            str(x)[:20] == "tensor([[ 1.,  2.],\n",
        )

    matches_cpu(run)


def test_a_masked_model_stops_compiling_and_reads_no_size():
    costs = []

    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid()).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        with counting() as cost, lazyxla.dynamic_shapes():
            for _ in range(8):
                x, y = torch.randn(16, 4).to(device), torch.rand(16).to(device)
                keep = x[:, 0] > 0
                optimizer.zero_grad()
                nn.BCELoss()(model(x[keep]).squeeze(), y[keep]).backward()
                optimizer.step()
        costs.append(cost)
        return list(model.parameters())

    matches_cpu(train, rtol=1e-4, atol=1e-5)
    assert costs[1].compiles <= 2 and costs[1].executions == 8 and "SizeRead" not in costs[1].counters
