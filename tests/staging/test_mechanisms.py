"""The cache of traces and the template of a tree, which all of staging shares."""

from collections import namedtuple

import pytest
import torch

from lazyxla._staging.trace_cache import TraceCache
from lazyxla._staging.trees import split_tree


def test_a_trace_is_made_once_for_each_key():
    cache = TraceCache()
    assert [cache.get(key, lambda new=new: new) for new, key in enumerate("abab")] == [0, 1, 0, 1]


def test_none_is_remembered_but_an_error_is_not():
    cache = TraceCache()
    with pytest.raises(ZeroDivisionError) as raised:
        cache.get("key", lambda: 1 / 0)
    assert raised.value.__context__ is None
    assert cache.get("key", lambda: None) is None
    assert cache.get("key", lambda: "again") is None


def test_a_trace_that_no_longer_holds_is_replaced():
    cache = TraceCache(still_holds=lambda trace: trace != "stale")
    found = [cache.get("key", lambda new=new: new) for new in ("stale", "fresh", "unused")]
    assert found == ["stale", "fresh", "fresh"]


def test_a_trace_is_kept_under_the_key_that_follows_it():
    cache = TraceCache()
    assert cache.get("before", lambda: 1, key_after=lambda _: "after") == 1
    assert cache.get("after", lambda: 2) == 1
    assert cache.get("before", lambda: 3, key_after=lambda _: None) == 3
    assert cache.get("before", lambda: 4) == 4


def test_a_full_cache_starts_again():
    cache = TraceCache(limit=2)
    assert [cache.get(key, lambda new=new: new) for new, key in enumerate("abaca")] == [0, 1, 0, 3, 4]


def test_a_template_puts_values_in_the_places_of_the_tensors():
    Pair = namedtuple("Pair", "left right")
    x, y = torch.zeros(1), torch.ones(2)
    tensors, template = split_tree({"scale": 2, "pair": Pair(x, None), "rest": ["text", y]})
    assert list(map(id, tensors)) == [id(x), id(y)]
    filled = template.fill(["x", "y"])
    assert filled == {"scale": 2, "pair": ("x", None), "rest": ["text", "y"]} and type(filled["pair"]) is Pair


def test_templates_differ_in_all_but_their_tensors():
    x = torch.zeros(1)
    assert split_tree((x, 1))[1] == split_tree((torch.ones(3), 1))[1]
    assert len({split_tree(tree)[1] for tree in [(x, 1), (x, 1.0), (x, True), (1, x), [x, 1]]}) == 5
