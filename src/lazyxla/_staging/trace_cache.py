"""Keeps the traces of a function, so that its Python runs once for each kind of call."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from lazyxla._tables import TABLE_LIMIT, remember

Trace = TypeVar("Trace")


class TraceCache(Generic[Trace]):
    """Up to `limit` traces, by key. `still_holds` checks on each hit what a key cannot say, such as a tensor's type."""

    def __init__(self, limit: int = TABLE_LIMIT, still_holds: Callable[[Trace], bool] | None = None) -> None:
        self._limit, self._still_holds = limit, still_holds
        self._traces: dict[Hashable, Trace] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._traces

    def get(
        self, key: Hashable, make: Callable[[], Trace], key_after: Callable[[Trace], Hashable | None] | None = None
    ) -> Trace:
        """The trace under `key`, or else a new one. An error of `make` is not remembered, but a result of None is.

        A function may change what its key describes, as by counting its calls. `key_after` then gives the key that the
        next call will have, or None if the new trace must not be kept.
        """
        try:
            trace = self._traces[key]
        except KeyError:
            pass
        else:
            if self._still_holds is None or self._still_holds(trace):
                return trace
        trace = make()
        new_key = key_after(trace) if key_after else key
        return trace if new_key is None else remember(self._traces, new_key, trace, self._limit)
