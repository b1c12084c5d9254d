"""Reductions and scans, in the corners where XLA's own differ from PyTorch's."""

import pytest
import torch
from harness import counting, matches_cpu

NAN, INF = float("nan"), float("inf")
EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_long_extremes_keep_nan(dtype):
    x = torch.linspace(-1, 1, 4 * 6000).reshape(4, 6000).to(dtype)
    x[0, 17], x[1, 3000:3002], x[2, :2] = NAN, NAN, torch.tensor([INF, -INF])
    matches_cpu(lambda x: (x.max(), x.amin(0), *x.max(1), *x.min(1), x.argmax(), x.norm(INF, dim=1)), x, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_ties_give_the_cpus_positions(dtype):
    x = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0]]).to(dtype)
    matches_cpu(lambda x: (*x.max(1), *x.min(0, keepdim=True), *x.cummax(1), *x.cummin(1)), x)


@pytest.mark.parametrize("values", [[3, -INF, 3, -INF, 0], [1, NAN, 2, NAN, 2]])
def test_ties_share_the_gradient_of_max_without_a_read(values):
    def gradients(x):
        with counting() as cost:
            results = [(y, torch.autograd.grad(y, x)) for y in (x.max(), x.min())]
        assert cost.executions == 0
        return results

    matches_cpu(gradients, torch.tensor(values, requires_grad=True))


def test_mean_of_ones_is_exactly_one():
    matches_cpu(lambda x: (x.mean(1), x[0].mean()), torch.ones(3, 41), **EXACT)


def test_constant_slices_have_no_variance():
    matches_cpu(lambda x: (x.var(1), x.std(1)), torch.full((3, 1001), 0.1), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_accumulate_in_float32(dtype):
    matches_cpu(lambda x: (x.sum(), (x * 64).mean(), x.cumsum(0), x.norm()), torch.ones(5000, dtype=dtype))


def test_integer_results_wrap_and_promote():
    x = torch.tensor([200, 100, 3], dtype=torch.uint8)
    matches_cpu(lambda x: (x.sum(), x.sum(dtype=torch.uint8), x.prod(dtype=torch.int8), x.cumsum(0), x.any()), x)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_empty_and_zero_dimensional_inputs():
    def reduce(empty, scalar):
        return (
            (empty.sum(0), empty.prod(0), empty.mean(0), empty.var(0), empty.logsumexp(0), empty.all(0)),
            (scalar.sum(0), *scalar.max(-1), scalar.std(), scalar.cumsum(0), scalar.norm(3), scalar.any(0)),
        )

    matches_cpu(reduce, torch.empty(0, 3), torch.tensor(-2.0))


def test_scans_and_logsumexp_of_special_values():
    x = torch.tensor([[1, NAN, 3, NAN], [-INF, -INF, 0, INF], [-INF] * 4, [INF, INF, 1, 0]])
    matches_cpu(lambda x: (x.logsumexp(1), x.logcumsumexp(1), *x.cummax(1), *x.cummin(1), x.nansum(1)), x)


def test_cumprod_stays_zero_before_factors_that_overflow():
    matches_cpu(lambda x: x.cumprod(0), torch.tensor([0.0] + [-1e10] * 99))


def test_norm_of_one_element_does_not_overflow():
    matches_cpu(lambda x: torch.linalg.vector_norm(x, dim=1), torch.tensor([[1e30], [-1e-30]]), **EXACT)
