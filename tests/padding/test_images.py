"""Ops over spatial dimensions that change, where the padding must look like the end of the image."""

import pytest
import torch
import torch.nn.functional as F
from harness import slow
from padding.helpers import matches_cpu_at_each_size, table


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (2, {"mode": "bilinear"}),
        slow(1, {"mode": "nearest"}),
        slow(2, {"mode": "nearest-exact"}),
        slow(1, {"mode": "linear", "align_corners": True}),
        slow(2, {"mode": "bicubic"}),
        slow(2, {"mode": "bicubic", "align_corners": True}),
        slow(3, {"mode": "trilinear"}),
        slow(2, {"mode": "area"}),
        slow(2, {"mode": "bilinear", "antialias": True}),
        slow(2, {"mode": "bicubic", "antialias": True}),
    ],
    ids=str,
)
def test_interpolation(rank, options):
    def resize(new, n):
        x, fixed = new(2, 2, *[n + 1, n, 4][:rank]), new(1, 2, *[7] * rank)
        by_size = [F.interpolate(y, size, **options) for y, size in [(x, 8), (x, 2 * n - 7), (fixed, n)]]
        return by_size, [F.interpolate(x, scale_factor=factor, **options) for factor in (2, 0.6)]

    matches_cpu_at_each_size(resize, sizes=(5, 12, 8, 9, 10))


def test_a_bicubic_scale_factor_that_changes_only_some_sizes():
    def resize(new, n):
        return F.interpolate(new(1, 2, n, 6), scale_factor=1.1, mode="bicubic")

    matches_cpu_at_each_size(resize, sizes=(5, 12, 8, 10))


def unpool(new, n):
    x = new(2, 2, n, n + 3)
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)


def pool_whole(new, n):
    x = new(2, 3, n)
    return F.max_pool1d(x, n, return_indices=True), F.avg_pool1d(x, n)


@table(
    "max whole",
    max=lambda new, n: F.max_pool2d(new(2, 2, n, n + 1), 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
    average=lambda new, n: F.avg_pool2d(new(n, 2, n, n + 1), 3, 2, 1, ceil_mode=True),
    inside=lambda new, n: F.avg_pool3d(new(1, 2, n, 4, n), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    whole=pool_whole,
    pyramid=lambda new, n: F.max_pool2d(
        new(2, n, 14), (n // 2, n), (n // 2, 2), 1, ceil_mode=True, return_indices=True
    ),
    wide_average=lambda new, n: F.avg_pool2d(new(2, 3 * n, 13), (n, 3), (n - 1, 2), 1, ceil_mode=True),
    adaptive=lambda new, n: (
        F.adaptive_avg_pool2d(new(2, n, 7), (3, n)),
        F.adaptive_max_pool2d(new(2, n, 7), (3, n), True),
    ),
    fractional=lambda new, n: F.fractional_max_pool2d(
        new(n, 2, 6, 6), 2, 3, _random_samples=new.constant(n, 2, 2).sigmoid()
    ),
    unpool=unpool,
)
def test_pooling(case):
    matches_cpu_at_each_size(case)


def sample(new, n, **options):
    grid = F.affine_grid(new(n, 2, 3), (n, n + 5, n + 2, n), align_corners=options["align_corners"])
    return F.grid_sample(new(n, 2, n + 1, n), grid, **options)


@table(
    "strided fold zeros",
    strided=lambda new, n: F.conv2d(new(n, 4, n, n + 1), new(2, 2, 3, 2), new(2), 2, 1, (1, 2), 2),
    transposed=lambda new, n: F.conv_transpose2d(new(2, n, n, 3), new(n, 2, 3, 3), new(2), 2, 1, 1),
    circular=lambda new, n: F.conv1d(F.pad(new(2, 2, n), (2, 1), "circular"), new(3, 2, 4)),
    borders=lambda new, n: [
        F.pad(new(2, n, n + 1), (n - 2, -1, 2, n - 1), mode) for mode in ("constant", "reflect", "replicate")
    ],
    unfold=lambda new, n: F.unfold(new(n, n - 1, n, n + 1), (2, 3), (2, 1), 1, (1, 2)),
    fold=lambda new, n: F.fold(new(2, 8, n * (n + 2)), (n + 1, n + 1), 2, padding=(0, 1)),
    shuffles=lambda new, n: F.pixel_unshuffle(F.pixel_shuffle(new(2, 4 * n, n, n + 1), 2) + 1, 2),
    zeros=lambda new, n: sample(new, n, align_corners=False),
    border=lambda new, n: sample(new, n, mode="bicubic", padding_mode="border", align_corners=True),
    reflection=lambda new, n: sample(new, n, padding_mode="reflection", align_corners=False),
    volume=lambda new, n: F.grid_sample(new(1, n, n, 3, n + 1), new(1, 2, n, 3, 3), align_corners=True),
)
def test_windows_and_grids(case):
    matches_cpu_at_each_size(case)


@pytest.mark.slow
def test_the_padding_loses_a_tie_with_minus_infinity():
    matches_cpu_at_each_size(
        lambda new, n: F.max_pool2d(new.constant(1, n, n) - torch.inf, 3, 2, 1, return_indices=True)
    )
