"""Random ops, judged by their distribution."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import counting, late_compiles

import lazyxla

COUNT = 20_000


@pytest.fixture(autouse=True)
def seeded_and_on_the_device():
    torch.manual_seed(0)
    with counting() as cost:
        yield
    assert not cost.fallbacks


def distance(ours, theirs):
    """The Kolmogorov-Smirnov statistic, scaled so that equal distributions pass 2.3 once in 20,000 times."""
    ours, theirs = (x.flatten().double().sort().values for x in (ours, theirs))
    points = torch.cat([ours, theirs])
    gap = torch.searchsorted(ours, points, right=True) - torch.searchsorted(theirs, points, right=True)
    return gap.abs().max() / math.sqrt(2 * len(ours))


def columns(x, *values):
    return x.new_tensor(values).expand(len(x), -1)


SAMPLERS = {
    "uniform": lambda x: [torch.rand_like(x), x.clone().uniform_(-2, 5), torch.rand_like(x, dtype=torch.float64)],
    "normal": lambda x: [torch.randn_like(x), x.clone().normal_(1, 3), torch.normal(x + 2, x + 0.5)],
    "complex": lambda x: [torch.randn_like(x, dtype=torch.cfloat).abs(), x.cfloat().normal_(2, 3).imag],
    "tails": lambda x: [x.clone().exponential_(3), x.clone().cauchy_(1, 2), x.clone().log_normal_(0, 0.5)],
    "integers": lambda x: [torch.randint_like(x, -3, 4), x.long().random_(), x.bool().random_(), x.byte().random_()],
    "wide integers": lambda x: [x.long().random_(-(2**63), None), x.clone().random_(), x.clone().geometric_(0.2)],
    "coins": lambda x: [(x + 0.3).bernoulli(), x.clone().bernoulli_(0.9), x.bool().bernoulli_(x + 0.1)],
    "noise": lambda x: [F.dropout(x + 1, 0.2), F.rrelu(x - 1, training=True)],
    "poisson": lambda x: torch.poisson(columns(x, 0, 0.4, 9, 10, 1e6)).unbind(1),
    "binomial": lambda x: torch.binomial(columns(x, 5, 30, 30, 1e5, 7), columns(x, 0.3, 0.4, 0.9, 0.6, 1)).unbind(1),
    "gamma": lambda x: torch._standard_gamma(columns(x, 0.1, 1, 40)).unbind(1),
    "dirichlet": lambda x: torch._sample_dirichlet(columns(x, 0.5, 2, 3)).unbind(1),
    "multinomial": lambda x: [
        columns(x, 1, 0, 2, 5).multinomial(1),
        columns(x, 1, 0, 2, 5).multinomial(3)[:, 1],
        x.new_tensor([[0, 1, 0, 2, 5, 0]]).multinomial(len(x), replacement=True),
    ],
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution(name):
    on_device = lazyxla.to_cpu(list(SAMPLERS[name](torch.zeros(COUNT, device="xla"))))
    for ours, theirs in zip(on_device, SAMPLERS[name](torch.zeros(COUNT)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert distance(ours, theirs) < 2.3


def test_draws_are_unrelated_to_their_neighbours_and_successors():
    draws = torch.stack([torch.rand(COUNT + 1, device="xla") for _ in range(4)]).cpu()
    correlations = torch.cat([draws[:, 1:], draws[:, :-1]]).corrcoef() - torch.eye(8)
    assert correlations.abs().max() < 4.5 / math.sqrt(COUNT)


def test_half_types_stay_below_the_upper_bound():
    x = torch.empty(COUNT, dtype=torch.bfloat16, device="xla")
    assert torch.rand_like(x).cpu().max() < 1
    assert x.uniform_(1, 2).cpu().max() < 2


def test_randperm_is_a_permutation():
    order = torch.randperm(1000, device="xla").cpu()
    assert order.sort().values.equal(torch.arange(1000))
    assert (order == torch.arange(1000)).sum() < 10


def test_dropout_masks_its_gradient_alike():
    x = torch.ones(100, device="xla", requires_grad=True)
    y = F.dropout(x, 0.4)
    y.backward(torch.ones_like(y))
    assert x.grad.cpu().equal(y.detach().cpu())


def test_new_parameters_do_not_recompile():
    x = torch.ones(8, device="xla")
    assert late_compiles(lambda step: x.copy_(F.dropout(x.normal_(step / 3, 1 + step / 3), 0.1 + step / 20))) == 0


@pytest.mark.parametrize(
    "draw", [torch.bernoulli, torch.poisson, lambda x: x.multinomial(1), lambda x: torch.normal(x, x)]
)
def test_negative_parameters_raise(draw):
    with pytest.raises(RuntimeError, match=r"-0\.5"):
        draw(torch.tensor([0.5, -0.5], device="xla")).cpu()
