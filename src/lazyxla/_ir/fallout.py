"""Which values of a graph a failure spoils, and what stands in their place.

A failure spoils the op that it happens in, and everything computed from that. A spoiled write is skipped, so its tensor
keeps the value that it had. A spoiled new result has no value. Three rules go further, to leave what the CPU would have
left by raising at the op:

- An assertion, which is an op with no result, spoils every op after it.
- A failure that spoils a backward pass, or a write that a module or an optimizer makes, spoils all later writes of
  modules and optimizers too. Weight decay and a batch norm's count depend on no label, but belong to the bad batch.
- A tensor with a spoiled write also loses its earlier writes since the failure. `average.mul_(0.9).add_(bad)` is not
  left half done.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from lazyxla._ir.cut import Step, is_leaf
from lazyxla._ir.node import COLLECTIVE, GRADIENT_OF, PICK


class Cause(NamedTuple):
    """A failure that happened, or a check that might fail."""

    #: Its place in the order of recording.
    position: int
    #: The slots that it spoils directly.
    slots: Sequence[int]
    is_assertion: bool = False
    #: It spoils the later writes of modules and optimizers, whatever depends on it in this graph.
    ends_step: bool = False


class Fallout:
    """Sets of causes are integers, with a bit for each cause."""

    def __init__(self, steps: Sequence[Step], causes: Sequence[Cause], positions: Sequence[int] = ()) -> None:
        """`causes` are in order of position. `positions` has each slot's, and is by default the slot itself."""
        self.steps, self.causes = steps, causes
        self._positions = positions or range(len(steps))
        self._cause_positions = [cause.position for cause in causes]
        self._first_versions = list(range(len(steps)))
        for slot, step in enumerate(steps):
            if step.replaces is not None:
                self._first_versions[slot] = self._first_versions[step.replaces]
        direct = [0] * len(steps)
        for index, cause in enumerate(causes):
            for slot in cause.slots:
                direct[slot] |= 1 << index
        self._assertions = sum(1 << index for index, cause in enumerate(causes) if cause.is_assertion)
        #: The causes that spoil the later writes of modules and optimizers.
        self.step_enders = sum(1 << index for index, cause in enumerate(causes) if cause.ends_step)
        #: For each slot, the causes that spoil it, and those that are known before its op runs.
        self.spoilers, self.upstream = self._spread(direct)
        for step, spoilers in zip(steps, self.spoilers):
            if step.writes_state or step.op.name == GRADIENT_OF:
                self.step_enders |= spoilers
        if self.step_enders:
            self.spoilers, self.upstream = self._spread(direct)

    def _before(self, slot: int) -> int:
        return (1 << bisect.bisect_left(self._cause_positions, self._positions[slot])) - 1

    def _spread(self, direct: Sequence[int]) -> tuple[list[int], list[int]]:
        spoilers, upstream = list(direct), [0] * len(direct)
        for slot, step in enumerate(self.steps if self.causes else ()):
            for source in step.inputs:
                upstream[slot] |= spoilers[source]
            if self._assertions and step.op.name != PICK and not is_leaf(step.op):
                upstream[slot] |= self._assertions & self._before(slot)
            if step.replaces is not None and step.writes_state:
                # A tensor that was made after the failure is an activation, and no part of the model's state.
                upstream[slot] |= self.step_enders & self._before(slot) & ~self._before(self._first_versions[slot])
            # A collective runs whatever its data is, since other ranks wait for it. Only a lost token stops it.
            spoilers[slot] |= spoilers[step.inputs[0]] if step.op.name == COLLECTIVE else upstream[slot]
        return spoilers, upstream

    def version_left(self, slot: int, failed: int) -> int:
        """The latest version of the slot's tensor that the `failed` causes spare, or else its first version."""
        while self.spoilers[slot] & failed and (earlier := self.steps[slot].replaces) is not None:
            slot = earlier
        return slot

    def rollbacks(self, slot: int) -> dict[int, int]:
        """Versions of the slot's tensor from before writes that its spoilers undo, by those causes. Latest first."""
        versions: dict[int, int] = {}
        causes, write = self.spoilers[slot] & ~self._before(self._first_versions[slot]), self.steps[slot].replaces
        while write is not None and (earlier := self.steps[write].replaces) is not None:
            if not (causes := causes & self._before(write)):
                break
            if causes & ~self.spoilers[write]:
                versions[causes] = earlier
            write = earlier
        return versions

    def can_lose(self, slot: int) -> bool:
        """Whether failures could leave the slot's tensor with no value at all."""
        return bool(self.spoilers[self.version_left(slot, -1)])
