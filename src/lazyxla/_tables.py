"""Keeps the tables that are keyed by shapes or signatures from growing for ever."""

from typing import Generic, TypeVar
from weakref import ref

Key = TypeVar("Key")
Value = TypeVar("Value")

TABLE_LIMIT = 4096


def remember(table: dict[Key, Value], key: Key, value: Value, limit: int = TABLE_LIMIT) -> Value:
    """Adds an entry, and returns its value. A full table is emptied first, which unlike an LRU costs a hit nothing."""
    if len(table) >= limit:
        table.clear()
    table[key] = value
    return value


class WeakTable(Generic[Key, Value]):
    """Finds a value for as long as something else holds it.

    Adding to a `WeakValueDictionary` costs more than making an op. This table has no callbacks, and instead drops its
    dead entries whenever it has doubled.
    """

    def __init__(self) -> None:
        self._references: dict[Key, ref[Value]] = {}
        self._sweep_at = TABLE_LIMIT

    def __len__(self) -> int:
        return len(self._references)

    def get(self, key: Key) -> Value | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def add(self, key: Key, value: Value) -> Value:
        """Returns the key's value, which is an earlier one if another thread has just added that."""
        if len(self._references) >= self._sweep_at:
            self._sweep()
        earlier = self._references.setdefault(key, ref(value))()
        if earlier is not None:
            return earlier
        self._references[key] = ref(value)
        return value

    def _sweep(self) -> None:
        references = self._references
        # Other threads may add entries meanwhile, so the table stays in place.
        for key, reference in references.copy().items():
            if reference() is None and references.get(key) is reference:
                references.pop(key, None)
        self._sweep_at = max(2 * len(references), TABLE_LIMIT)
