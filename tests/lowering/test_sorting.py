"""Sorting, ranking, searching and binning."""

import pytest
import torch
from harness import counting, matches_cpu, slow

import lazyxla

NAN, INF = float("nan"), float("inf")
EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_nan_of_either_sign_sorts_last_and_zeros_tie(dtype):
    def rank(x):
        sorts = [tuple(x.sort(stable=True, descending=descending)) for descending in (False, True)]
        return sorts, x.topk(4).values, x.topk(7, largest=False).values, x.kthvalue(8).values

    matches_cpu(rank, torch.tensor([0.0, -NAN, -0.0, INF, NAN, -INF, 0.0, -1.0], dtype=dtype), **EXACT)


def test_denormals_are_ordered():
    matches_cpu(lambda x: (x.argsort(), x.topk(2).indices), torch.tensor([2e-40, 0, 3e-40, -1e-40, 1e-40]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_integers_sort_to_the_ends_of_their_range(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([1, limits.min, limits.max, limits.max - 1, 1], dtype=dtype)
    matches_cpu(lambda x: (*x.sort(stable=True, descending=True), *x.topk(1, largest=False), *x.topk(2)), x)


def test_medians_and_modes_with_ties_and_nan():
    x = torch.tensor([[2, 1, 2, 1, 2, 1], [3, NAN, 1, NAN, 2, 4]])
    matches_cpu(lambda x: (*x.median(1), *x.nanmedian(1), x.median(), x.nanmedian(), *x[0].mode()), x)


def test_searches_with_repeats_and_nan():
    def search(edges, x):
        return (
            torch.searchsorted(edges, x),
            torch.bucketize(x, edges, right=True),
            torch.bucketize(1.5, edges.long()[:4]),
        )

    matches_cpu(search, torch.tensor([0, 1, 1, 2, NAN]), torch.tensor([-INF, 1, 2, NAN, INF]))


def test_isin_among_many_candidates():
    candidates = torch.cat([torch.arange(200.0).flip(0), torch.full((300,), NAN), torch.tensor([INF])])
    matches_cpu(torch.isin, torch.tensor([-1, 0, 0.5, 199, 200, NAN, INF]), candidates)


def test_values_on_bin_edges():
    def count(x):
        return x.histc(41, 0, 41), x.histc(7), x[:1].histc(4), *torch.histogram(x, 41), *torch.histogram(x, x[::5])

    matches_cpu(count, torch.arange(42.0), **EXACT)


@pytest.mark.parametrize("dtype", [torch.uint8, slow(torch.int32)])
def test_histc_takes_integers_as_cuda_does(dtype):
    x = torch.tensor([[0, 7, 200], [3, 3, 8]], dtype=dtype)

    def histograms(x):
        return [x.histc(8, 0, 7), x.histc(5), x[1, :2].histc(3), x[:0].histc(2), torch.histc(x, 4, out=x.new_empty(0))]

    with counting() as cost:
        got = lazyxla.to_cpu(histograms(x.to("xla")))
    torch.testing.assert_close(got, [counts.to(dtype) for counts in histograms(x.double())])
    assert (cost.executions, cost.fallbacks) == (1, {})
    with pytest.raises(RuntimeError, match="max must be larger"):
        x.to("xla").histc(3, 2, 1)


def test_histc_refuses_an_infinite_range():
    with pytest.raises(RuntimeError, match="not finite"):
        torch.tensor([1, INF], device="xla").histc().cpu()
