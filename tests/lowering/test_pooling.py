import functools

import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu


def with_gradient(pool):
    def run(x):
        results = pool(x)
        values = results[0] if isinstance(results, tuple) else results
        weights = torch.arange(values.numel(), device=x.device).view_as(values) % 5
        return results, torch.autograd.grad(values, x, weights.to(x.dtype))

    return run


def samples(x, rank):
    return torch.linspace(0, 0.99, 6 * rank).view(2, 3, rank).to(x)


MAXIMA = {
    "padded": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "dilated": lambda x: F.max_pool3d(x, 2, (1, 2, 3), dilation=2, return_indices=True),
    "large": lambda x: F.max_pool2d(x, 6, 1, 2, return_indices=True),
    "adaptive": lambda x: F.adaptive_max_pool3d(x, (2, 3, 11), return_indices=True),
    "fractional": lambda x: F.fractional_max_pool2d(x, 2, (4, 3), None, True, samples(x, 2)),
    "fractional volume": lambda x: F.fractional_max_pool3d(x[None], 2, (1, 4, 3), None, True, samples(x, 3)[:1, :2]),
}
AVERAGES = {
    "padded": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "padding not counted": lambda x: F.avg_pool3d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "divisor": lambda x: F.avg_pool2d(x, (2, 3), divisor_override=-5),
    "adaptive": lambda x: F.adaptive_avg_pool3d(x, (2, 3, 11)),
    "adaptive and wide": lambda x: F.adaptive_avg_pool2d(x.flatten(2), (3, 8)),
    "adaptive, wide and uneven": lambda x: F.adaptive_avg_pool2d(x.flatten(2), (1, 5)),
}


@pytest.mark.parametrize("pool", [*MAXIMA.values(), *AVERAGES.values()], ids=[*MAXIMA, *AVERAGES])
def test_ties_nan_and_infinity(pool):
    x = torch.randn(2, 3, 8, 9).round()
    x[0, 0, 2, 3:5], x[0, 0, 3, 3], x[1, :, :4] = torch.nan, torch.nan, -torch.inf
    matches_cpu(with_gradient(pool), x.requires_grad_())


def test_integers():
    def pool(x):
        return F.avg_pool2d(x, 2), F.max_pool2d(x.to(torch.uint8), 3, 1, 1, return_indices=True)

    matches_cpu(pool, torch.randint(-9, 2, (2, 6, 6)))


def test_unpooling_keeps_the_last_duplicate(request):
    # The CPU's threads race to write a duplicate, so only one thread gives a reference.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    indices = torch.tensor([[[5, 0], [5, 15]]])
    matches_cpu(
        with_gradient(lambda x: F.max_unpool2d(x, indices.to(x.device), 2)), torch.randn(1, 2, 2).requires_grad_()
    )


def test_unpooling_out_of_range_raises():
    with pytest.raises(RuntimeError, match="invalid max index: 16"):
        F.max_unpool2d(torch.ones(1, 2, 2, device="xla"), torch.tensor([[[0, 1], [2, 16]]], device="xla"), 2).cpu()
