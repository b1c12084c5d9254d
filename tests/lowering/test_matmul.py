import random
import re

import pytest
import torch
import torch.nn.functional as F
from harness import late_compiles, matches_cpu

from lazyxla._frontend.inspection import program_of
from lazyxla._lowering import processor


def test_zero_beta_ignores_nan():
    def products(x, a):
        return [
            torch.addmm(x, a[0], a[1], beta=0),
            torch.baddbmm(x, a, a, beta=0.0),
            torch.addbmm(x, a, a, beta=0),
            torch.addmv(x[0], a[0], a[1, 0], beta=0),
            torch.addr(x, a[0, 0], a[0, 1], beta=0),
        ]

    matches_cpu(products, torch.full((3, 3), torch.nan), torch.randn(2, 3, 3))


def test_narrow_floats_accumulate_in_float32():
    ones = torch.ones(2, 1000, dtype=torch.bfloat16)
    matches_cpu(lambda x: (x @ x.T, x @ x[0], x[0] @ x[1]), ones, rtol=0, atol=0)


def test_exact_dtypes_and_empty_contraction():
    def products(large, small, empty):
        flags = small > 100
        return large @ large, small @ small, torch.addr(flags, flags[0], flags[1]), empty @ empty.T

    small = torch.randint(256, (3, 3), dtype=torch.uint8)
    matches_cpu(products, torch.randint(2**30, (3, 3)), small, torch.ones(2, 0))


def test_bilinear_gradients():
    def gradients(*operands):
        return torch.autograd.grad(F.bilinear(*operands).square().sum(), operands)

    matches_cpu(gradients, *(torch.randn(shape, requires_grad=True) for shape in [(5, 2), (5, 3), (4, 2, 3)]))


def test_changing_factors_stop_compiling():
    x = torch.randn(2, 2, device="xla")
    assert late_compiles(lambda step: torch.addmm(x, x, x, beta=step / 2, alpha=step / 3).cpu(), warm_up=4) == 0


def whole_numbers(*shape):
    """Their products are exact in any order."""
    return torch.randint(-3, 4, shape).float()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 512, 512), (5, 512, 512), (1024, 16, 256), (1024, 256, 16)]
)
def test_large_linear(rows, inputs, outputs):
    def with_gradients(x, weight, bias, grad):
        y = F.linear(x, weight, bias)
        return y, torch.autograd.grad(y, (x, weight, bias), grad), torch.addmm(bias, x[0], weight.T)

    operands = [whole_numbers(*shape).requires_grad_() for shape in [(1, rows, inputs), (outputs, inputs), (outputs,)]]
    matches_cpu(with_gradients, *operands, whole_numbers(1, rows, outputs), rtol=0, atol=0)


def test_large_batch_of_small_products():
    a, b = whole_numbers(2, 64, 64, 64)
    a[0, 0, 0], a[1, 1, 1] = torch.nan, torch.inf
    matches_cpu(lambda a, b: (a @ b, a.mT @ b.mT, torch.baddbmm(b, a, b, alpha=2)), a, b, rtol=0, atol=0)


def products_and_gradients(x, weight, batch):
    y, z = F.linear(x, weight), batch.mT @ batch
    return y, z, x.T @ y, batch @ batch.mT, torch.autograd.grad((y, z), (x, weight, batch), (y.detach(), z.detach()))


@pytest.mark.parametrize("has_instructions", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_bfloat16_products(monkeypatch, seed, has_instructions):
    monkeypatch.setattr(processor, "multiplies_bfloat16", lambda: has_instructions)
    # A lowering is traced once for each shape, so the two kinds of processor get different ones.
    rows, inputs, outputs = (2 * size + has_instructions for size in random.Random(seed).sample(range(20, 90), 3))
    shapes = (rows, inputs), (outputs, inputs), (40, rows, outputs)
    operands = [whole_numbers(*shape).bfloat16().requires_grad_() for shape in shapes]
    matches_cpu(products_and_gradients, *operands, rtol=0, atol=0)


@pytest.mark.skipif(not processor.multiplies_bfloat16(), reason="this processor multiplies float32 faster")
def test_bfloat16_operands_are_not_widened():
    shapes = (256, 128), (512, 128), (8, 96, 64)
    operands = [torch.ones(shape, dtype=torch.bfloat16).to("xla").requires_grad_() for shape in shapes]
    *products, gradients = products_and_gradients(*operands)
    compiled = program_of([*products, *gradients]).lower().compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", compiled))
    assert {types[left] for left in re.findall(r" dot\((%[^,]+),", compiled)} == {"bf16"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_linear_of_one_row(dtype, seed):
    inputs, outputs = random.Random(seed).sample(range(1, 40) if seed % 2 else range(260, 500), 2)
    operands = [whole_numbers(*shape).to(dtype) for shape in [(1, 1, inputs), (outputs, inputs), (outputs,)]]
    matches_cpu(lambda x, weight, bias: (F.linear(x, weight, bias), F.linear(x, weight.T.contiguous().T)), *operands)
