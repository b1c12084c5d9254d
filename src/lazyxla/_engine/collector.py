"""Moves Python's garbage collections to the ends of steps.

A step's nodes and tensors all live until its end and then die by reference count. Collections in the middle of it
find nothing, yet age those objects, which soon sets off full collections.
"""

import gc

from lazyxla import _settings

#: More than the objects that the collector tracks for a node, its tensor and its storage.
_OBJECTS_PER_NODE = 12


class _Tracked:
    """Unlike a list or a tuple, never comes from a free list, so each one counts as an allocation."""


class Collector:
    """Keeps Python's threshold for young objects above what one step allocates."""

    def __init__(self) -> None:
        #: Python's own threshold, and the last that was set here.
        self._usual = self._ours = gc.get_threshold()[0]
        #: How many young objects the first step after the last collection left alive. Each later step replaces as many.
        self._left_by_a_step: int | None = None

    def after_launch(self, nodes: int) -> None:
        """Lets Python collect now if objects are piling up, and leaves room for another graph of this size."""
        if gc.get_threshold()[0] != self._ours or not self._ours or not _settings.collect_between_steps.get():
            return  # The program has tuned the collector itself.
        young = gc.get_count()[0]
        self._left_by_a_step = young if self._left_by_a_step is None else min(young, self._left_by_a_step)
        if self._ours > self._usual and young > self._left_by_a_step + self._usual:
            self._left_by_a_step = None
            # Unlike `gc.collect`, this leaves it to Python which generations are due, and respects `gc.disable`.
            gc.set_threshold(1)
            _Tracked(), _Tracked(), _Tracked()
        # Shrinks slowly, so that a small program between two steps does not undo it.
        self._ours = max(self._usual, _OBJECTS_PER_NODE * nodes, self._ours * 7 // 8)
        gc.set_threshold(self._ours)
