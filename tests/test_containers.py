"""The walker of users' containers."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import torch

from lazyxla._containers import map_tensors, tensors_in

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    value: object


class OnlyTensors(dict):
    def __setitem__(self, key, value):
        if not torch.is_tensor(value):
            raise TypeError("This mapping holds only tensors")
        super().__setitem__(key, value)


def test_containers_come_back_in_their_own_types_and_the_originals_are_untouched():
    def build(x):
        return [Pair(x, "text"), OrderedDict(key=(x, None)), Record({x})]

    x = torch.ones(())
    data, mapped = build(x), map_tensors(build(x), torch.neg)
    assert mapped[0].left == -1 and mapped == build(mapped[0].left)
    assert list(map(type, mapped)) == [Pair, OrderedDict, Record]
    map_tensors(data, torch.neg)
    assert data == build(x)


def test_each_tensor_is_found_once_in_order_even_in_a_mapping_that_checks_its_values():
    a, b = torch.ones(1), torch.ones(1)
    assert list(map(id, tensors_in([b, OnlyTensors(first=a, second=b), 3]))) == [id(b), id(a)]
