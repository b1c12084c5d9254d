"""Finds a point that repeats in a loop which marks no steps."""

from collections.abc import Iterable
from typing import NamedTuple

from lazyxla._ir.op import Op
from lazyxla._tables import remember

_OPS_REMEMBERED = 20_000


class Anchor(NamedTuple):
    """An op before which to cut."""

    op: Op
    #: How many ops lay between its last two occurrences.
    period: int


class Periods:
    """Tracks how often each op recurs.

    An op that occurs once in each pass of the outermost loop has the longest period of all. Cutting the
    graph just before that op gives the same graph each time, whatever the loop is made of.
    """

    def __init__(self) -> None:
        self._clock = 0
        #: For each op, when it last occurred and how long after the time before.
        self._seen: dict[Op, tuple[int, int]] = {}

    def clear(self) -> None:
        self._seen.clear()

    def observe(self, ops: Iterable[Op]) -> None:
        """Takes the next ops that were recorded."""
        for op in ops:
            self._clock += 1
            last, _ = self._seen.get(op, (self._clock, 0))
            remember(self._seen, op, (self._clock, self._clock - last), _OPS_REMEMBERED)

    def anchor(self) -> Anchor | None:
        """The op with the longest period among those that are not overdue; the first seen of equals."""
        recurring = (Anchor(op, period) for op, (last, period) in self._seen.items() if self._clock - last < period)
        return max(recurring, key=lambda anchor: anchor.period, default=None)
