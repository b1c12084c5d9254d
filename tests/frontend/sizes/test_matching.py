"""A size from data that must equal a fixed size is checked by the program, and is not read."""

import pytest
import torch
import torch.nn.functional as F
from frontend.sizes.helpers import selected
from harness import counting, matches_cpu

import lazyxla


def values(*shape, like):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).to(like.device)


def classes(count, like):
    return torch.arange(count).remainder(2).to(like.device)


#: Functions of a matrix with two columns, each with numbers of rows that it accepts, and one that it refuses.
CASES = {
    "pointwise": (lambda x: x * values(3, 2, like=x), (1, 3), 2),
    "untagged": (lambda x: torch.rsub(x, values(3, 1, like=x)), (1, 3), 0),
    "empty": (lambda x: x + values(0, 2, like=x), (0, 1), 2),
    "above the bound": (lambda x: x + values(9, 2, like=x), (1,), 2),
    "in place": (lambda x: x.add_(values(3, 2, like=x)), (3,), 1),
    "bias": (lambda x: torch.addmm(x, values(3, 4, like=x), values(4, 2, like=x)), (1, 3), 4),
    "product": (lambda x: values(2, 3, like=x) @ x, (3,), 1),
    "channels": (lambda x: F.conv1d(x, values(4, 3, 2, like=x)), (3,), 2),
    "scatter": (lambda x: x.select_scatter(values(3, like=x), 1, 0), (3,), 2),
    "view": (lambda x: x.view(2, 3) + 1, (3,), 2),
    "split": (lambda x: x.split([1, 2])[1] + 1, (3,), 4),
    "targets": (lambda x: F.nll_loss(x, classes(3, x)), (3,), 2),
}


def matrix(rows, device):
    return selected(torch.arange(2.0 * rows).view(rows, 2) + 1, device, extra=5 - rows)


@pytest.mark.parametrize("case", CASES)
def test_the_program_checks_the_match(case, request):
    if case == "targets" and torch.__version__ < "2.12":
        request.applymarker(pytest.mark.xfail(strict=True, reason="This PyTorch's `nll_loss` reads the size in C++."))
    function, accepted, refused = CASES[case]
    with counting() as cost:
        got = [function(matrix(rows, "xla")) for rows in accepted]
    assert cost.executions == 0
    torch.testing.assert_close(lazyxla.to_cpu(got), [function(matrix(rows, "cpu")) for rows in accepted])

    with pytest.raises((RuntimeError, ValueError)) as on_cpu:
        function(matrix(refused, "cpu"))
    result = function(matrix(refused, "xla"))
    with pytest.raises(on_cpu.type, match=rf"size (is|of) ({refused}|{2 * refused})\b"):
        result.cpu() if case != "empty" else lazyxla.sync(wait=True)  # Reading no elements runs nothing.


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.fft(x, dim=0),
        lambda x: torch.linalg.solve(x.sum(1).view(-1, 1, 1) * torch.eye(2, device=x.device), values(2, 2, like=x)),
        lambda x: torch.ops.aten.sum_to_size(values(2, 2, like=x), x.shape),
    ],
    ids=["no padding rule", "vectors or a matrix", "broadcast in C++"],
)
def test_a_call_that_is_valid_at_other_sizes_is_not_held_to_one(function):
    for rows in 1, 2:
        torch.testing.assert_close(function(matrix(rows, "xla")).cpu(), function(matrix(rows, "cpu")))


def test_a_mismatch_that_is_read_for_a_gradient_raises_once():
    x = matrix(2, "xla").requires_grad_()
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(x, classes(3, x)).cpu()
    lazyxla.sync()
    assert x.sum().item() == 10


@pytest.mark.parametrize("case", ["pointwise", "view", "split", "targets"])
def test_the_gradient_has_the_dynamic_shape(case):
    def run(device):
        x = matrix(3, device).requires_grad_()
        return torch.autograd.grad(CASES[case][0](x).square().sum(), x)

    matches_cpu(run)
