"""Walks an op's arguments or results, which nest in plain tuples and lists and may be None.

PyTorch's pytrees would also enter named tuples and dicts, and are too slow to run for every op.
"""

from collections.abc import Callable, Iterable
from typing import Any


def flatten(entries: Iterable[object]) -> list[Any]:
    """The leaves, without the Nones: `(a, [b, None])` gives `[a, b]`."""
    leaves = []
    for entry in entries:
        if type(entry) is tuple or type(entry) is list:
            leaves += flatten(entry)
        elif entry is not None:
            leaves.append(entry)
    return leaves


def map_to_lists(function: Callable[[Any], object], entries: Iterable[object]) -> list[Any]:
    """The entries with `function` applied to each leaf. Nones stay, and each sequence becomes a list."""
    return [
        map_to_lists(function, x) if type(x) is tuple or type(x) is list else None if x is None else function(x)
        for x in entries
    ]


def map_to_tuples(function: Callable[[Any], object], entries: Iterable[object]) -> tuple[Any, ...]:
    """As `map_to_lists`, but with tuples, so that the result can be a key or a part of an op."""
    mapped = [
        map_to_tuples(function, x) if type(x) is tuple or type(x) is list else None if x is None else function(x)
        for x in entries
    ]
    return tuple(mapped)
