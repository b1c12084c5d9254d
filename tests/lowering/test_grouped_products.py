import pytest
import torch
from harness import counting, matches_cpu, slow


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def integers(*shape):
    """Their products are exact in any order."""
    return torch.randint(-3, 4, shape).float().requires_grad_()


def with_gradients(a, b, ends):
    y = torch._grouped_mm(a, b, ends)
    return y, torch.autograd.grad(y, (a, b), y.detach().clamp(-2, 2))


#: Groups that are empty, that take several tiles, and that end in the last tile.
ENDS = offsets(0, 37, 37, 40)


@pytest.mark.parametrize(
    ("a", "b", "ends"),
    [
        ((40, 4), (4, 4, 8), ENDS),
        slow((4, 8, 4), (4, 40), ENDS),
        slow((4, 40), (40, 8), ENDS),
        ((2, 4, 8), (2, 8, 4), None),
    ],
    ids=["2x3", "3x2", "2x2", "3x3"],
)
def test_each_kind_of_operands(a, b, ends):
    matches_cpu(with_gradients, integers(*a), integers(*b), ends)


@pytest.mark.slow
def test_weights_that_are_stored_transposed_in_half_precision():
    a, b = integers(40, 8).bfloat16(), integers(4, 16, 8).bfloat16()
    matches_cpu(lambda a, b, ends: with_gradients(a, b.mT, ends), a, b, ENDS)


def test_rows_are_aligned_and_offsets_count_as_the_ends_of_slices():
    def run(a, b, ends):
        return torch._grouped_mm(a, b.mT, ends, out_dtype=torch.float32)

    assert matches_cpu(run, integers(9, 4), integers(4, 3, 4), offsets(5, 2, -2, 99)).stride() == (4, 1)


def test_a_nan_stays_in_its_group_and_rows_of_no_group_reach_nothing():
    def run(a, b, grad, ends):
        y = torch._grouped_mm(a, b, ends)
        grad_a, grad_b = torch.autograd.grad(y, (a, b), grad)
        assert y.is_cpu or not (y[6:].any() or grad_a[6:].any())
        return y[:6], grad_a[:6], grad_b

    a, grad = integers(8, 4), integers(8, 4)
    a.data[6:] = grad.data[6:] = a.data[0] = torch.nan
    assert matches_cpu(run, a, integers(2, 4, 4), grad, offsets(2, 6))[2][1].isfinite().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b, ends: torch._grouped_mm(a, b),
        lambda a, b, ends: torch._grouped_mm(a, b, ends.long()),
        lambda a, b, ends: torch._grouped_mm(a, b, ends[:1]),
        lambda a, b, ends: torch._grouped_mm(a, b, ends, bias=a[:2]),
        lambda a, b, ends: torch._grouped_mm(a, b, ends, out_dtype=torch.float16),
        lambda a, b, ends: torch._grouped_mm(a.double(), b.double(), ends),
        lambda a, b, ends: torch._grouped_mm(a.half(), b, ends),
        lambda a, b, ends: torch._grouped_mm(a[:, :3].contiguous(), b[:, :3], ends),
    ],
)
def test_errors_are_the_cpus(call):
    messages = []
    for device in "cpu", "xla":
        with counting() as cost, pytest.raises(RuntimeError) as error:
            call(torch.ones(4, 8).to(device), torch.ones(2, 8, 8).to(device).mT, offsets(1, 4).to(device))
        messages.append(str(error.value))
    assert messages[0] == messages[1] and cost.executions == 0
