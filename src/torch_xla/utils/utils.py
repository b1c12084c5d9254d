"""Small helpers that PyTorch/XLA's examples use."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Generic

from lazyxla._containers import Data, instances_in, map_instances


class SampleGenerator(Generic[Data]):
    """A loader that gives the same `data` `sample_count` times."""

    def __init__(self, data: Data, sample_count: int) -> None:
        self._data, self._sample_count, self._count = data, sample_count, 0

    def __iter__(self) -> Iterator[Data]:
        return SampleGenerator(self._data, self._sample_count)

    def __len__(self) -> int:
        return self._sample_count

    def __next__(self) -> Data:
        """`data` again, until the count is reached."""
        if self._count >= self._sample_count:
            raise StopIteration
        self._count += 1
        return self._data

    next = __next__


def getenv_as(name: str, type: Callable[[str], object], defval: object = None) -> Any:
    """An environment variable converted by `type`, or `defval` if it is not set."""
    text = os.environ.get(name)
    if text is None:
        return defval
    return text.lower() not in ("", "0", "false") if type is bool else type(text)


def check_env_flag(name: str, default: str = "") -> bool:
    """Whether an environment variable says yes, as "1", "true" and "on" do."""
    return os.environ.get(name, default).upper() in ("1", "TRUE", "ON", "YES", "Y")


def as_list(value: object) -> list[Any] | tuple[Any, ...]:
    """A list or a tuple as it is, and anything else in a list."""
    return value if isinstance(value, list | tuple) else [value]


def for_each_instance(value: object, select_fn: Callable[[object], bool], fn: Callable[[Any], object]) -> None:
    """Calls `fn` once on each item in `value`'s containers that `select_fn` picks."""
    for item in instances_in(value, select_fn):
        fn(item)


def for_each_instance_rewrite(value: Data, select_fn: Callable[[object], bool], fn: Callable[[Any], object]) -> Data:
    """A copy of `value`, with `fn` applied to each item in its containers that `select_fn` picks."""
    return map_instances(value, select_fn, fn)
