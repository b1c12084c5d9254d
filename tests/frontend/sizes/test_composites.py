"""Ops that PyTorch's C++ would run only on fixed sizes stay lazy, also for selections of one row or none."""

import pytest
import torch
import torch.nn.functional as F
from frontend.sizes.helpers import matches_cpu_lazily, selected
from harness import matches_cpu


def invertible(x):
    return x.detach() + 5 * torch.eye(3, device=x.device)


CASES = {
    "interpolate": lambda x: [F.interpolate(x, 5), F.interpolate(x, scale_factor=1.5, mode="linear")],
    "arranging": lambda x: [x.rot90(), x.rot90(3, (2, 0)), torch.kron(x, x[:, 0]), torch.view_copy(x, (-1, 9))],
    "norms": lambda x: [torch.linalg.matrix_norm(x), torch.linalg.matrix_norm(x, -1)],
    "without a gradient": lambda x: [x.detach().median(), x.detach().histc(4), invertible(x).det()],
}


@pytest.mark.parametrize("case", CASES)
def test_composites_read_nothing(case):
    for rows in 0, 1, 4:
        x = torch.randn(rows, 3, 3)
        matches_cpu_lazily(CASES[case], x, extra=6 - rows)


def test_a_gradient_that_needs_fixed_sizes_gets_them():
    def run(device):
        torch.manual_seed(0)
        x = selected(torch.randn(3, 2, 2), device).requires_grad_()
        return torch.autograd.grad(x.median() + x.det().sum(), x)

    matches_cpu(run)
