"""Sizes that are often 1, 0 or equal by chance, such as the numbers of boxes in the images of a batch."""

import pytest
import torch
from harness import counting
from padding.helpers import hostile_padding, matches_cpu_at_each_size, table

import lazyxla
from lazyxla._passes import work


def compiles(function, *shapes):
    """Compares the function with the CPU's on tensors of these shapes, and says how many programs that compiled."""
    tensors = [torch.randn(shape) for shape in shapes]
    with hostile_padding(is_uneven=False), counting() as cost:
        got = lazyxla.to_cpu(function(*lazyxla.to_device(tensors)))
    torch.testing.assert_close(got, function(*tensors))
    return cost.compiles


def areas(*images):
    return sum(((boxes[:, 2] - boxes[:, 0]) * boxes[:, 1::2].sum(1)).softmax(0).max() for boxes in images if len(boxes))


def batch_compiles(*batches):
    return [compiles(areas, *((count, 4) for count in counts)) for counts in batches]


def test_a_size_of_one_runs_on_the_program_for_larger_ones():
    assert batch_compiles((5, 6, 7), (6, 7, 5), (1, 5, 6), (5, 1, 1), (1, 1, 1)) == [1, 1, 0, 0, 0]


def test_twins_that_were_equal_or_fixed_by_chance_cost_no_compile():
    assert batch_compiles((5, 5, 7, 3), (6, 6, 7, 9), (2, 8, 5, 6), (7, 3, 1, 2)) == [1, 1, 0, 0]


def test_a_graph_that_lacks_a_part_is_padded_from_the_start():
    full, gap = [(5, 6, 7, 8, 9, 3), (6, 7, 8, 9, 3, 5)], [(5, 0, 7, 8, 9, 3), (9, 0, 2, 3, 5, 6), (1, 0, 6, 7, 1, 8)]
    assert batch_compiles(*full, *gap) == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("function", [torch.add, lambda a, b: a.expand_as(b) * 2, lambda a, b: b.clone().copy_(a) + b])
def test_a_size_of_one_that_broadcasts_is_not_taken_for_a_padded_one(function):
    for first, second in (5, 5), (7, 7), (1, 6), (1, 1), (6, 6), (1, 8):
        compiles(function, (first, 3), (second, 3))


def test_a_size_that_stays_one_leaves_the_larger_program_once_that_pays(monkeypatch):
    monkeypatch.setattr(work, "_TO_COMPILE", 100_000)
    sizes = [(40, 900), (50, 800), *((1, 700 + step) for step in range(40))]
    with lazyxla.explain(quiet=True) as report:
        counts = [compiles(torch.sin, shape) for shape in sizes]
    assert counts[2] == 0 and sum(counts[-10:]) == 0
    assert any(program.sizes.startswith("input 0 is [1, <=") for program in report.padded)


def written_through_views(new, n):
    x = new(n, 4, n + 2) * 1
    x[:, 1::2, 1:] = new(n, 2, n + 1)
    return x.transpose(0, 1)[1:].flatten(1), x[-1]


@table(
    "views statistics",
    views=written_through_views,
    statistics=lambda new, n: (new(n, 3).var(0, correction=0), new(3, n).log_softmax(1), new(n).sort()[0]),
    products=lambda new, n: new(n, 3) @ new(3, n) @ new(n, 2),
    indexing=lambda new, n: new(n, 4)[new.below(n, 7)].index_add(0, new.below(7, n), new(n, 4)),
    joining=lambda new, n: torch.cat([new(n, 2), new(3, 2)]).roll(1, 0).cumsum(0),
    resizing=lambda new, n: torch.nn.functional.interpolate(new(2, 2, n), size=7, mode="linear", align_corners=True),
)
def test_values_and_gradients_at_a_size_of_one(case):
    matches_cpu_at_each_size(case, sizes=(5, 12, 1), compiles=None)
