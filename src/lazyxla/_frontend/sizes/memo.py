"""Remembers results about sizes for one step, in which PyTorch asks the same few questions thousands of times.

The table is `engine.memo`. The engine empties it at each cut, so a size that nothing else holds dies with its step.
"""

import functools
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from lazyxla._engine.engine import engine
from lazyxla._tables import remember

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

#: The most entries, for a loop that never runs the graph.
MEMO_LIMIT = 50_000
_MISSING = object()


def memoised(function: Callable[[*Args], Result]) -> Callable[[*Args], Result]:
    """`functools.cache` until the next cut, for a function that takes only positional arguments."""

    @functools.wraps(function)
    def lookup(*args: *Args) -> Result:
        key = (function, *args)
        result: Result = engine.memo.get(key, _MISSING)
        return remember(engine.memo, key, function(*args), MEMO_LIMIT) if result is _MISSING else result

    return lookup
