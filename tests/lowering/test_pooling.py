import functools
import random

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


@pytest.mark.parametrize("seed", range(12))
def test_random_windows(seed):
    choose = random.Random(seed).choice
    rank = choose([2, 2, 3])
    size, stride = ([choose([1, 2, 3]) for _ in range(rank)] for _ in range(2))
    options = size, stride, [choose(range(taps // 2 + 1)) for taps in size]
    dilation, ceil_mode, counts_padding = choose([1, 2]), choose([False, True]), choose([False, True])
    x = torch.randn(*choose([[], [2]]), choose([4, 9]), *(choose(range(5, 10)) for _ in size)).round()
    x[x == 2], x[x < 0] = torch.nan, -torch.inf
    maximum, average = getattr(F, f"max_pool{rank}d"), getattr(F, f"avg_pool{rank}d")
    matches_cpu(with_gradient(lambda x: maximum(x, *options, dilation, ceil_mode, True)), x.requires_grad_())
    matches_cpu(with_gradient(lambda x: average(x, *options, ceil_mode, counts_padding)), x)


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
