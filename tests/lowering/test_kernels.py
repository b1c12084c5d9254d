"""What XLA:CPU makes of a step: which kernels it compiles, and what it computes twice."""

import re

import torch
import torch.nn.functional as F
from harness import matches_cpu

from lazyxla._frontend.inspection import program_of


def kernels_of(*tensors):
    """The text of each loop that computes the tensors, without the names that tell equal ones apart."""
    compiled = program_of(list(tensors)).lower().compile().as_text()
    bodies = re.findall(r"^%fused_computation.*?^}", compiled, re.MULTILINE | re.DOTALL)
    return [re.sub(r"%[\w.-]+|param_[\d.]+|, metadata=.*", "", body) for body in bodies]


def test_layers_with_numbers_of_their_own_share_their_kernels():
    def distinct_kernels(depth):
        x, weight = torch.randn(2, 64, 64).to("xla")
        for layer in range(depth):
            x = F.leaky_relu(x @ weight, 0.1 + layer / 100)
        return len(set(kernels_of(x)))

    assert distinct_kernels(9) == distinct_kernels(3)


def test_a_table_of_cosines_is_computed_once():
    table, rows = torch.randn(64).to("xla").cos(), torch.randn(100, 64).to("xla")
    (kernel,) = [kernel for kernel in kernels_of(rows * table, rows + table) if " cosine(" in kernel]
    assert "[100,64]" not in kernel


def test_slices_of_a_permuted_tensor():
    def slices(x):
        y = x.permute(0, 2, 1, 3) * 2
        return [view + 1 for view in (y[..., 4:], y[:, 1:, :, :3], y[1, :, 2], y[:, :, 1:4].mT, y[:, :, ::2, 5])]

    matches_cpu(slices, torch.randn(2, 5, 3, 8))


def test_gradient_of_large_slices_of_bfloat16():
    def gradient(x, grad):
        return torch.autograd.grad(torch.cat([-x[..., 24:], x[..., :24]], -1), x, grad)

    x, grad = torch.randn(2, 10, 90, 40, dtype=torch.bfloat16)
    matches_cpu(gradient, x.requires_grad_(), grad, rtol=0, atol=0)
