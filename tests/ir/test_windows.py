"""A window must select exactly the elements that `as_strided` does."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyxla._ir.window import find_window


def selected(window, length, offset):
    """The positions in the storage that the window's reshape and slice take."""
    starts = np.unravel_index(offset, window.extents) if window.extents else ()
    cuts = [slice(at, at + (size - 1) * step + 1, step) for at, size, step in zip(starts, window.sizes, window.steps)]
    return np.arange(length).reshape(window.extents)[tuple(cuts)].reshape(-1).tolist()


def strided(shape, stride):
    return SimpleNamespace(shape=tuple(shape), stride=tuple(stride))


def window_of(view, base=None):
    base = torch.empty(view.untyped_storage().nbytes() // 8) if base is None else base
    return find_window(strided(base.shape, base.stride()), strided(view.shape, view.stride()), view.storage_offset())


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 13)), max_size=3), st.integers(0, 9), st.integers(0, 30))
@settings(max_examples=1500)
def test_a_window_takes_the_elements_of_any_strided_view(dims, offset, spare):
    shape, stride = tuple(size for size, _ in dims), tuple(step for _, step in dims)
    length = offset + sum((size - 1) * step for size, step in dims) + 1 + spare
    window = find_window(strided([length], [1]), strided(shape, stride), offset)
    if window.extents is not None:
        view = torch.arange(length).as_strided(window.distinct, stride, offset).permute(window.order)
        assert math.prod(window.extents) == length
        assert selected(window, length, offset) == view.reshape(-1).tolist()


@pytest.mark.parametrize(
    ("take", "is_whole"),
    [
        (lambda x: x.permute(2, 0, 1), True),
        (lambda x: x.view(24, 5).expand(2, 24, 5), True),
        (lambda x: x[1], False),
        (lambda x: x[:, 1:5:2, -1], False),
        (lambda x: x[..., 1:4].transpose(0, 1), False),
    ],
)
def test_everyday_views_need_no_gather(take, is_whole):
    window = window_of(take(torch.arange(120).view(4, 6, 5)))
    assert window.extents is not None and window.is_whole == is_whole


def test_overlapping_windows_are_gathered():
    assert window_of(torch.arange(10).unfold(0, 4, 2)).extents is None


def test_the_window_does_not_change_with_the_row():
    x = torch.arange(120).view(4, 6, 5)
    assert len({window_of(row) for row in x}) == 1


@pytest.mark.parametrize(
    ("take", "groups"),
    [
        (lambda x: x[:, -1], [((0,), (0,)), ((1,), ()), ((2,), (1,))]),
        (lambda x: x.flatten(0, 1), [((0, 1), (0,)), ((2,), (1,))]),
        (lambda x: x[..., 4:].unflatten(2, (2, 2)).transpose(1, 2), [((0,), (0,)), ((1,), (2,)), ((2,), (1, 3))]),
        (lambda x: x[:, ::2], [((0,), (0,)), ((1,), (1,)), ((2,), (2,))]),
    ],
)
def test_the_groups_of_a_view_are_the_same_at_every_length(take, groups):
    for length in range(3, 18):
        x = torch.empty(4, length, 8)
        assert list(window_of(take(x), x).groups) == groups
