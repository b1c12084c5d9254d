"""Elementwise ops and factories, at the corners where XLA's own forms differ from PyTorch's."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import counting, late_compiles, matches_cpu

import lazyxla

EXACT = {"rtol": 0, "atol": 0}
CORNERS = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3, -3, 49, math.inf, -math.inf, math.nan])


def test_division_by_a_number_is_correctly_rounded():
    def divide(x):
        return x / 41, x / x[:1], x.div(41, rounding_mode="trunc"), x // 41, x.round(decimals=-1), x.round(decimals=3)

    matches_cpu(divide, torch.arange(1, 500.0) * 41, **EXACT)


def test_logarithms_and_exp2_are_exact_at_powers():
    twos, tens = torch.arange(-30.0, 30), torch.tensor([10.0**power for power in range(10)])
    matches_cpu(lambda x, y: (x.exp2(), x.exp2().log2(), y.log10()), twos, tens, **EXACT)


def test_nan_and_infinity():
    def apply(x, y):
        unary = x.sign(), x.relu(), x.frac(), x.sinh(), x.cosh(), x.sigmoid(), x.nan_to_num(), x.angle(), x.logit(0.1)
        powers = [x**exponent for exponent in (0, 0.5, -0.5, 2, 3, -1, 1.7)]
        binary = x.maximum(y), x.fmin(y), x.clamp(y, 1 - y), x // y, x % y, x.xlogy(y), x.logaddexp(y), x.hypot(y)
        return unary, powers, binary, x * (y > 0), x.heaviside(y), x / y

    matches_cpu(apply, CORNERS, CORNERS[:, None])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_integer_arithmetic_is_exact(dtype):
    def apply(x, y):
        divisions = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x.gcd(y)
        return divisions, x**y, x**3, 3**y, x << y, x >> y, x.sign()

    values = torch.tensor([1, -1, 2, -7, 7, 64, 101, 2**53 + 1]).to(dtype)
    matches_cpu(apply, values, values[:, None])


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(divide):
    x = torch.tensor([4, 0], device="xla")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(x, x).cpu()


def test_negative_power_of_integers_raises_after_a_valid_one():
    x = torch.tensor([2, 3], device="xla")
    assert (x**5).tolist() == [32, 243]
    with pytest.raises(RuntimeError, match="negative integer powers"):
        (x**-5).cpu()


def test_numbers_with_half_types():
    x = torch.linspace(-3, 3, 61).bfloat16()
    matches_cpu(lambda x: (x * 1.003, x / 0.3003, x == 0.1, x > 0.7, x % 0.3, x.clamp(max=0.3)), x, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activation_gradients(dtype):
    activations = F.relu, F.relu6, F.elu, F.celu, F.gelu, F.silu, F.mish, F.softplus, F.logsigmoid, F.glu
    activations += F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.leaky_relu, torch.tanh, torch.sigmoid

    def gradients(x):
        results = [activation(x) for activation in activations]
        return results, [torch.autograd.grad(result, x, torch.ones_like(result)) for result in results]

    matches_cpu(gradients, torch.tensor([-3, -0.5, -0.2, 0, 0.5, 3, 6, 30], dtype=dtype, requires_grad=True))


def test_new_floats_do_not_recompile():
    x = torch.ones(4, device="xla")

    def step(index):
        value = 0.11 + index / 7
        x.add_(torch.full_like(x, value), alpha=value).clamp_(max=value).lerp_(x * value, value)
        x.masked_fill_(x > value, value).pow_(value).add_(torch.empty_like(x).fill_(value))
        x.add_(torch.linspace(0, value, 4, device="xla")).add_(torch.arange(index, index + 4, device="xla"))

    assert late_compiles(step) == 0


def test_overwriting_drops_the_old_value():
    x = torch.tensor([4, 0], device="xla")
    with counting() as cost:
        assert (x // x).zero_().tolist() == [0, 0]
        assert (x // x).fill_(3).tolist() == [3, 3]
    assert not cost.fallbacks
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):  # As on the CPU, though no read depends on it.
        lazyxla.sync(wait=True)


def test_ranges_and_patterns():
    def make(device):
        return (
            torch.arange(-1, 1, 0.1, device=device),
            torch.arange(2**60, 2**60 + 3, device=device),
            torch.linspace(0, 49, 50, dtype=torch.int64, device=device),
            torch.linspace(3, 9, 1, device=device),
            torch.logspace(0, 3, 4, dtype=torch.int64, device=device),
            [torch.tril_indices(4, 3, offset, device=device) for offset in (-2, 0, 5)],
            [torch.triu_indices(4, 3, offset, device=device) for offset in (-2, 0, 2)],
        )

    matches_cpu(make)


def test_windows():
    windows = torch.bartlett_window, torch.blackman_window, torch.hamming_window, torch.hann_window, torch.kaiser_window

    def make(device):
        plain = [window(*args, device=device) for window in windows for args in ((1,), (8,), (7, False))]
        return (
            plain,
            torch.hamming_window(6, True, 0.3, 0.2, device=device),
            torch.kaiser_window(6, False, 3.0, device=device),
        )

    matches_cpu(make)


def test_factories_fill_an_out_tensor():
    def fill(empty, grid):
        return (
            torch.arange(6, out=grid.clone()),
            torch.linspace(0, 1, 5, out=empty.clone()),
            torch.logspace(0, 1, 5, base=3, out=empty.clone()),
            torch.eye(2, out=empty.clone()),
            torch.eye(2, 3, out=grid.clone()),
            torch.randperm(5, out=empty.long()).sort().values,
        )

    matches_cpu(fill, torch.empty(0), torch.zeros(2, 3))


def test_complex_corners():
    z = torch.tensor([0, 1 + 5j, -2 - 4j])
    matches_cpu(lambda z: (z.log2(), z.sgn(), z ** (z + 3), z.logaddexp(z.flip(0)), z / 3), z)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arctangents_of_enough_elements_to_vectorize(dtype):
    def run(x):
        ones = torch.ones_like(x)
        return x.atan(), x.atan2(ones), torch.complex(ones, x).angle()

    matches_cpu(run, torch.randn(64, 100, dtype=dtype))
    matches_cpu(lambda x: torch.complex(torch.ones_like(x), x).rsqrt(), torch.randn(64, 100, dtype=dtype))


def test_silu_gradient_far_from_zero():
    x = torch.tensor([-torch.inf, -200.0, -80.0, -20.0, -0.0, 0.5, 20.0, 200.0, torch.inf, torch.nan])
    matches_cpu(torch.ops.aten.silu_backward, torch.ones_like(x), x, atol=0, rtol=1e-6)


def test_conj_physical_in_place_and_out():
    x = torch.randn(5, dtype=torch.complex64)
    matches_cpu(lambda x: (torch.conj_physical(x, out=x.new_empty(0)), x.conj_physical_()), x)
