"""Moves Python's garbage collections to the ends of steps.

A step's nodes and tensors all live until its end and then die by reference count. Collections in the middle of it
find nothing, yet age those objects, which soon sets off full collections: half the host's time on a deep model.
"""

import gc

from lazyxla import _settings

#: More than the objects that the collector tracks for a node, its tensor and its storage.
_OBJECTS_PER_NODE = 12

#: Python's own threshold for young objects, and the last that was set here.
_usual = _ours = gc.get_threshold()[0]
#: How many young objects the first step after the last collection left alive. Each later step replaces as many.
_left_by_a_step: int | None = None


class _Tracked:
    """Unlike a list or a tuple, never comes from a free list, so each one counts as an allocation."""


def after_launch(nodes: int) -> None:
    """Lets Python collect now if objects are piling up, and leaves room for another graph of this size."""
    global _ours, _left_by_a_step
    if gc.get_threshold()[0] != _ours or not _ours or not _settings.collect_between_steps.get():
        return  # The program has tuned the collector itself.
    young = gc.get_count()[0]
    _left_by_a_step = young if _left_by_a_step is None else min(young, _left_by_a_step)
    if _ours > _usual and young > _left_by_a_step + _usual:
        _left_by_a_step = None
        gc.set_threshold(1)
        _Tracked(), _Tracked(), _Tracked()
    # Shrinks slowly, so that a small program between two steps does not undo it.
    _ours = max(_usual, _OBJECTS_PER_NODE * nodes, _ours * 7 // 8)
    gc.set_threshold(_ours)
