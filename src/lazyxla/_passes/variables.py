"""Which integers of a skeleton vary, and which of those have always been equal."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from lazyxla._passes.skeleton import Integers

FIXED = -1


class Variables:
    """What a padded program assumes of its graph's integers. Nothing else about them is compiled in.

    The assumptions are only a guess from earlier graphs, so `values_in` checks them all before each launch.
    """

    def __init__(self, example: Integers, is_size: npt.NDArray[np.bool_], labels: Integers | None = None) -> None:
        self._example, self._is_size = example, is_size
        #: For each integer its variable, or `FIXED` if it has never changed.
        self.labels = np.full(len(example), FIXED) if labels is None else labels
        self._varying = np.flatnonzero(self.labels != FIXED)
        self._labels_of_varying = self.labels[self._varying]
        #: For each variable, the first of its integers.
        self.firsts = self._varying[np.unique(self._labels_of_varying, return_index=True)[1]]
        #: For each variable, whether it is the size of any tensor, and so needs a bound.
        self.is_size: list[bool] = np.isin(np.arange(len(self.firsts)), self.labels[is_size]).tolist()

    def __len__(self) -> int:
        return len(self.firsts)

    def values_in(self, integers: Integers) -> list[int] | None:
        """The value of each variable, or None if these integers break an assumption."""
        values, expected = integers[self.firsts], self._example.copy()
        expected[self._varying] = values[self._labels_of_varying]
        return values.tolist() if np.array_equal(expected, integers) else None

    def allowing(self, integers: Integers) -> "Variables":
        """The fewest variables that serve these integers, and all that this object serves."""
        varying = np.flatnonzero((self.labels != FIXED) | (integers != self._example))
        histories = np.stack([self.labels[varying], self._example[varying], integers[varying]])
        labels = self.labels.copy()
        labels[varying] = np.unique(histories, axis=1, return_inverse=True)[1].reshape(-1)
        return Variables(self._example, self._is_size, labels)

    def with_more(self, groups: Sequence[Sequence[int]]) -> "Variables":
        """With a variable of its own for each of these groups of integers."""
        labels = self.labels.copy()
        for label, group in enumerate(groups, len(self)):
            labels[group] = label
        varying = labels != FIXED
        labels[varying] = np.unique(labels[varying], return_inverse=True)[1]
        return Variables(self._example, self._is_size, labels)


def fits(values: Sequence[int], bounds: Sequence[int | None]) -> bool:
    return all(value <= (math.inf if bound is None else bound) for value, bound in zip(values, bounds))
