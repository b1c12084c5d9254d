"""Small helpers that PyTorch/XLA's examples use."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from lazyxla._containers import map_instances


class SampleGenerator:
    """A loader that gives the same `data` `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._sample_count, self._count = data, sample_count, 0

    def __iter__(self) -> Iterator[Any]:
        return SampleGenerator(self._data, self._sample_count)

    def __len__(self) -> int:
        return self._sample_count

    def __next__(self) -> Any:
        if self._count >= self._sample_count:
            raise StopIteration
        self._count += 1
        return self._data

    next = __next__


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    text = os.environ.get(name)
    if text is None:
        return defval
    return text.lower() not in ("", "0", "false") if type is bool else type(text)


def as_list(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def for_each_instance(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> None:
    map_instances(value, select_fn, lambda item: (fn(item), item)[1])


def for_each_instance_rewrite(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> Any:
    return map_instances(value, select_fn, fn)
