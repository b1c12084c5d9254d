"""Each op's result is a rounded value of its dtype, the same for every op that reads it."""

import re

import pytest
import torch
from harness import counting, matches_cpu

import lazyxla
from lazyxla._frontend.inspection import program_of

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
EIGHT_BITS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]

#: Each ends in a product or a quotient, which XLA would fuse with a subtraction that follows.
PRODUCERS = {
    "scaled": lambda x, y: x * 0.3,
    "product": lambda x, y: x * y,
    "quotient": lambda x, y: x / 3,
    "square": lambda x, y: x**2,
    "alpha": lambda x, y: torch.add(x, y[:, :1], alpha=0.3),
    "addcmul": lambda x, y: torch.addcmul(x[:1], x, y[:, :1], value=0.3),
    "lerp": lambda x, y: torch.lerp(x, y[:1], 0.3),
    "rsqrt": lambda x, y: x.abs().rsqrt(),
    "silu": lambda x, y: torch.nn.functional.silu(x),
    "gelu": lambda x, y: torch.nn.functional.gelu(x),
    "softmax": lambda x, y: x.softmax(0),
    "layer norm": lambda x, y: torch.nn.functional.layer_norm(x, x.shape[1:], y[0], y[1]),
    "outer": lambda x, y: x[:, :1] @ y[:1],
    "through a view": lambda x, y: (x * y).t().clone().neg(),
    "in place": lambda x, y: x.clone().mul_(y),
    "list": lambda x, y: torch._foreach_mul([x], 0.3)[0],
}


@pytest.mark.parametrize("shape", [(16, 7), (128, 128)], ids=["small", "large"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_smallest_element_less_the_minimum_is_zero(dtype, shape):
    x, y = (torch.randn(shape).to("xla", dtype) for _ in range(2))
    lowest = {name: ((z := produce(x, y)) - z.amin(1, True)).amin(1) for name, produce in PRODUCERS.items()}
    assert [name for name, values in lazyxla.to_cpu(lowest).items() if values.any()] == []


def test_a_call_that_is_not_inlined_stands_in_for_the_choice():
    x, grad = (torch.randn(512, 512).to("xla") for _ in range(2))
    (z,) = torch.autograd.grad(torch.nn.functional.layer_norm(x.requires_grad_(), [512]), x, grad)
    lowest = (z - z.amin(1, True)).amin(1)
    compiled = program_of([lowest]).lower().compile().as_text()
    assert re.search(r" call\(.*native_layer_norm_backward", compiled)
    assert not lowest.any()


def test_an_overflow_between_two_ops_is_seen():
    def chains(x):
        return x.exp().log(), x * x / x, (x * x).sqrt(), 1 / (1 / x), x * 0 / x / x, x.exp() * (-x).exp(), (x**3) ** -1

    matches_cpu(chains, torch.tensor([3.0, 120.0, -120.0, 1e25, 1e-25, 0.0]))


def test_a_broadcast_tensor_divided_by_itself_is_one():
    matches_cpu(lambda x: (y := x.expand(64, 8)) / y, torch.rand(64, 1), rtol=0, atol=0)


def test_an_exponent_is_rounded_to_a_half_type():
    matches_cpu(lambda x: x**1.7, torch.rand(64).bfloat16() * 1e18)


def test_a_narrow_result_is_rounded_before_it_is_widened():
    matches_cpu(lambda x: ((x * 0.3).float(), x.float().half().double()), torch.randn(64).bfloat16(), rtol=0, atol=0)


def test_gradients_through_a_maximum_of_products_agree():
    def gradient(x):
        y = x * 0.3
        return torch.autograd.grad((y - y.amax(1, True)).abs().sum() + y.amax(), x)

    matches_cpu(gradient, torch.randn(32, 32, requires_grad=True))


@pytest.mark.parametrize("source", [torch.float32, torch.float64, torch.bfloat16, torch.int32], ids=str)
def test_casts_to_eight_bits_are_the_cpus(source):
    halves = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.float16).double()
    x = torch.cat([halves, halves * (1 + 2**-20), halves * (1 + 2**-40), halves * 1e10])
    x = x.to(source) if source.is_floating_point else torch.arange(-70_000, 70_000, dtype=source)
    matches_cpu(lambda x: [x.to(dtype).float() for dtype in EIGHT_BITS], x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float64_beside_a_tie_is_narrowed_as_on_the_cpu(dtype):
    ties = 1 + (torch.arange(16, dtype=torch.float64) + 0.5) * torch.finfo(dtype).eps
    x = torch.cat([ties - 2**-40, ties, ties + 2**-40, ties.new_tensor([0, 1e-300, 1e300, torch.inf, torch.nan])])
    matches_cpu(lambda x: x.to(dtype), torch.cat([x, -x]), rtol=0, atol=0)


def test_a_comparison_has_the_default_dtype_of_its_own_time():
    x = torch.tensor([1 << 24, (1 << 24) + 1]).to("xla")
    narrow = x == 16777217.0, torch.searchsorted(x, 16777217.0)
    torch.set_default_dtype(torch.float64)
    try:
        wide = x == 16777217.0, torch.searchsorted(x, 16777217.0)
        assert [each.tolist() for each in narrow] == [[True, True], 0]
    finally:
        torch.set_default_dtype(torch.float32)
    assert [each.tolist() for each in wide] == [[False, True], 1]


def test_value_checks_follow_the_setting_for_a_program_that_is_already_compiled(monkeypatch):
    def pick():
        return torch.ones(5).to("xla")[torch.tensor([99]).to("xla")].tolist()

    with pytest.raises(IndexError):
        pick()
    with monkeypatch.context() as patched:
        patched.setenv("LAZYXLA_VALUE_CHECKS", "0")
        assert pick() == [1]
    with counting() as cost, pytest.raises(IndexError):
        pick()
    assert cost.compiles == 0


def test_every_kind_of_float32_is_rounded_to_bfloat16_as_on_the_cpu():
    upper = torch.arange(1 << 16)[:, None] << 16
    x = (upper + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).to(torch.int32).view(torch.float32)
    matches_cpu(lambda x: x.bfloat16(), x, rtol=0, atol=0)


@pytest.mark.parametrize(
    "blend",
    [
        lambda image, grey: image.add(grey, alpha=-0.4),
        lambda image, grey: torch.rsub(grey, image, alpha=0.3),
        lambda image, grey: torch.addcmul(image, grey, grey, value=0.3),
    ],
)
def test_a_sum_with_a_broadcast_product_is_the_same_inside_a_reduction(blend):
    y = blend(torch.rand(2, 3, 19, 23).to("xla"), torch.rand(2, 1, 19, 23).to("xla"))
    below_the_maximum = y.amax(1, keepdim=True) - y
    del y
    assert not below_the_maximum.cpu().amin(1).any()
