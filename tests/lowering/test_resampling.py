import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import matches_cpu, slow

MODES = [
    (1, {"mode": "nearest"}),
    (3, {"mode": "nearest-exact"}),
    (1, {"mode": "linear", "align_corners": True}),
    (2, {"mode": "bilinear"}),
    (3, {"mode": "trilinear"}),
    (2, {"mode": "bicubic"}),
    (2, {"mode": "bilinear", "antialias": True}),
    (2, {"mode": "bicubic", "antialias": True}),
]


@pytest.mark.parametrize(("rank", "options"), MODES, ids=str)
def test_interpolation_in_float64(rank, options):
    def resize(x):
        results = [F.interpolate(x, scale_factor=factors[:rank], **options) for factors in ([2.0] * 3, [0.3, 1.1, 1.7])]
        return results, torch.autograd.grad(sum(y.square().sum() for y in results), x)

    x = torch.randn(1, 2, *(17, 5, 4)[:rank], dtype=torch.float64, requires_grad=True)
    matches_cpu(resize, x, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("rank", "options"), MODES[1:], ids=str)
def test_a_scale_factor_that_changes_no_size(rank, options):
    def resize(x):
        y = F.interpolate(x, scale_factor=1.1, **options)
        return y, torch.autograd.grad(y.square().sum(), x)

    matches_cpu(resize, torch.randn(1, 2, *(8, 5, 4)[:rank], dtype=torch.float64, requires_grad=True))


def test_long_axes_round_their_positions_as_the_cpu_does():
    modes = "nearest", "nearest-exact", "linear"
    matches_cpu(lambda x: [F.interpolate(x, 4099, mode=mode) for mode in modes], torch.randn(1, 1, 2870))


def test_a_nan_stays_local():
    x = torch.randn(1, 1, 12, 12)
    x[..., 5, 5] = torch.nan
    matches_cpu(lambda x: [F.interpolate(x, 5, mode="bilinear", antialias=aa) for aa in (False, True)], x)


def test_what_the_cpu_decides_by_kernel_falls_back():
    x = torch.randint(256, (1, 3, 6, 6), dtype=torch.uint8)
    matches_cpu(lambda x: F.interpolate(x, 9), x)
    matches_cpu(lambda x: F.interpolate(x, 9, mode="bilinear"), x, fallbacks=["aten::upsample_bilinear2d"])
    matches_cpu(lambda x: F.interpolate(x, scale_factor=1.1), x, fallbacks=["aten::upsample_nearest2d"])


@pytest.mark.parametrize(("rank", "mode"), [(2, "bilinear"), (2, "nearest"), slow(2, "bicubic"), slow(3, "bilinear")])
def test_grid_sampling_on_edges_and_ties(rank, mode):
    def sample(x, grid):
        options = zip(["zeros", "border", "reflection"], itertools.cycle([mode != "nearest", False]))
        results = [F.grid_sample(x, grid, mode, padding, align_corners) for padding, align_corners in options]
        return results, torch.autograd.grad(sum(y.square().sum() for y in results), (x, grid))

    x = torch.randn(2, 2, *(5, 4, 1)[:rank], dtype=torch.float64, requires_grad=True)
    grid = torch.randint(-14, 15, (2, *[4] * rank, rank), dtype=torch.float64) / 4
    matches_cpu(sample, x, grid.requires_grad_())


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_points_that_are_not_finite(rank):
    grid = torch.zeros(1, *[2] * rank, rank)
    grid.view(-1)[0], grid.view(-1)[-1] = torch.nan, torch.inf
    matches_cpu(
        lambda x, grid: [F.grid_sample(x, grid, "bilinear", padding, False) for padding in ("zeros", "border")],
        torch.randn(1, 2, *[3] * rank),
        grid,
    )


def test_affine_grids():
    def grids(flat, solid):
        return F.affine_grid(flat, [2, 1, 3, 4], True), F.affine_grid(solid, [2, 1, 2, 1, 5], False)

    matches_cpu(grids, torch.randn(2, 2, 3), torch.randn(2, 3, 4))
