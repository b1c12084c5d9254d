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

from lazyxla._ir.graph import Graph
from lazyxla._ir.op import COLLECTIVE, GRADIENT_OF


class Cause(NamedTuple):
    """A failure that happened, or a check that might fail."""

    #: Its place in the order of recording.
    time: int
    #: The positions of the steps that it spoils directly.
    spoils: Sequence[int]
    is_assertion: bool = False
    #: It spoils the later writes of modules and optimizers, whatever depends on it in this graph.
    ends_step: bool = False


class Fallout:
    """Which causes spoil each step of a graph. A set of causes is an integer, with a bit for each cause.

    The compiled program and the host both follow this, so they agree on which writes were skipped.
    """

    def __init__(self, graph: Graph, causes: Sequence[Cause], times: Sequence[int] = ()) -> None:
        """`causes` are in order of time. `times` has that of each step, and is by default its position."""
        steps = graph.steps
        self.steps, self.causes = steps, causes
        self._times = times or range(len(steps))
        self._cause_times = [cause.time for cause in causes]
        self._first_versions = list(range(len(steps)))
        for position, step in enumerate(steps):
            if step.replaces is not None:
                self._first_versions[position] = self._first_versions[step.replaces]
        direct = [0] * len(steps)
        for index, cause in enumerate(causes):
            for position in cause.spoils:
                direct[position] |= 1 << index
        self._assertions = sum(1 << index for index, cause in enumerate(causes) if cause.is_assertion)
        #: The causes that spoil the later writes of modules and optimizers.
        self.step_enders = sum(1 << index for index, cause in enumerate(causes) if cause.ends_step)
        #: For each step, the causes that spoil it, and those that are known before its op runs.
        self.spoilers, self.upstream = self._spread(direct)
        for step, spoilers in zip(steps, self.spoilers):
            if step.writes_state or step.op.name == GRADIENT_OF:
                self.step_enders |= spoilers
        if self.step_enders:
            self.spoilers, self.upstream = self._spread(direct)

    def _before(self, position: int) -> int:
        """The causes that come before a step."""
        return (1 << bisect.bisect_left(self._cause_times, self._times[position])) - 1

    def _spread(self, direct: Sequence[int]) -> tuple[list[int], list[int]]:
        spoilers, upstream = list(direct), [0] * len(direct)
        for position, step in enumerate(self.steps if self.causes else ()):
            for source in step.inputs:
                upstream[position] |= spoilers[source]
            if self._assertions and step.op.is_call:
                upstream[position] |= self._assertions & self._before(position)
            if step.replaces is not None and step.writes_state:
                # A tensor that was made after the failure is an activation, and no part of the model's state.
                upstream[position] |= (
                    self.step_enders & self._before(position) & ~self._before(self._first_versions[position])
                )
            # A collective runs whatever its data is, since other ranks wait for it. Only a lost token stops it.
            spoilers[position] |= spoilers[step.inputs[0]] if step.op.name == COLLECTIVE else upstream[position]
        return spoilers, upstream

    def version_left(self, position: int, failed: int) -> int:
        """The latest version of a step's tensor that the `failed` causes spare, or else its first version."""
        while self.spoilers[position] & failed and (earlier := self.steps[position].replaces) is not None:
            position = earlier
        return position

    def rollbacks(self, position: int) -> dict[int, int]:
        """The versions that a step's tensor goes back to if earlier writes are undone, by cause and latest first."""
        versions: dict[int, int] = {}
        causes, write = (
            self.spoilers[position] & ~self._before(self._first_versions[position]),
            self.steps[position].replaces,
        )
        while write is not None and (earlier := self.steps[write].replaces) is not None:
            if not (causes := causes & self._before(write)):
                break
            if causes & ~self.spoilers[write]:
                versions[causes] = earlier
            write = earlier
        return versions

    def can_lose(self, position: int) -> bool:
        """Whether failures could leave a step's tensor with no value at all."""
        return bool(self.spoilers[self.version_left(position, -1)])
