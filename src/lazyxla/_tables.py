"""Keeps the tables that are keyed by shapes or signatures from growing for ever."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

TABLE_LIMIT = 16384


def remember(table: dict[Key, Value], key: Key, value: Value, limit: int = TABLE_LIMIT) -> Value:
    """Adds an entry, and returns its value. A full table is emptied first, which unlike an LRU costs a hit nothing."""
    if len(table) >= limit:
        table.clear()
    table[key] = value
    return value
