import pytest
import torch
from harness import matches_cpu


def test_rows_that_are_not_finite():
    x = torch.randn(4, 7000)
    x[0, 17], x[1], x[2, 5], x[3, ::2] = torch.nan, -torch.inf, torch.inf, -torch.inf
    matches_cpu(lambda x: (x.softmax(1), x.log_softmax(1), torch.ops.aten._safe_softmax(x, 1)), x)


def test_scalar():
    def with_gradient(x):
        return x.softmax(0), torch.autograd.grad(x.log_softmax(-1) + x.softmax(0), x)

    matches_cpu(with_gradient, torch.tensor(3.0, requires_grad=True))


def test_large_gradient():
    x, grad = torch.randn(2, 256, 1024, dtype=torch.float64, requires_grad=True)
    matches_cpu(lambda x, grad: torch.autograd.grad(x.log_softmax(1), x, grad), x, grad)


@pytest.mark.parametrize("width", [8, 4096])
def test_temperature_near_zero(width):
    matches_cpu(lambda x: (x * 1.2345e11).softmax(1), torch.randn(8, width))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_large_logarithm(dtype, dim):
    x = torch.randn(300, 1000, dtype=dtype)
    x[0, 17], x[1], x[2, 5], x[3, ::2] = torch.nan, -torch.inf, torch.inf, -torch.inf
    matches_cpu(lambda x: (x.float().log_softmax(dim), (x.float() * 1.2345e11).log_softmax(dim).amax(dim)), x)
