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


class Fault(NamedTuple):
    """A failure that happened, or a check that might fail."""

    #: Its place in the order of recording.
    time: int
    #: The positions of the values that it spoils directly.
    spoils: Sequence[int]
    is_assertion: bool = False
    #: It spoils the later writes of modules and optimizers, whatever depends on it in this graph.
    ends_step: bool = False


class Fallout:
    """Which faults spoil each value of a graph. A set of faults is an integer, with a bit for each fault.

    The compiled program and the host both follow this, so they agree on which writes were skipped.
    """

    def __init__(self, graph: Graph, faults: Sequence[Fault], times: Sequence[int] = ()) -> None:
        """`faults` are in order of time. `times` has that of each value, and is by default its position."""
        instructions = graph.instructions
        self.instructions, self.faults = instructions, faults
        self._times = times or range(len(instructions))
        self._fault_times = [fault.time for fault in faults]
        self._first_versions = list(range(len(instructions)))
        for position, instruction in enumerate(instructions):
            if instruction.replaces is not None:
                self._first_versions[position] = self._first_versions[instruction.replaces]
        direct = [0] * len(instructions)
        for index, fault in enumerate(faults):
            for position in fault.spoils:
                direct[position] |= 1 << index
        self._assertions = sum(1 << index for index, fault in enumerate(faults) if fault.is_assertion)
        #: The faults that spoil the later writes of modules and optimizers.
        self.step_enders = sum(1 << index for index, fault in enumerate(faults) if fault.ends_step)
        #: For each value, the faults that spoil it, and those that are known before its op runs.
        self.spoilers, self.upstream = self._spread(direct)
        for instruction, spoilers in zip(instructions, self.spoilers):
            if instruction.writes_state or instruction.op.name == GRADIENT_OF:
                self.step_enders |= spoilers
        if self.step_enders:
            self.spoilers, self.upstream = self._spread(direct)

    def _before(self, position: int) -> int:
        """The faults that come before a value."""
        return (1 << bisect.bisect_left(self._fault_times, self._times[position])) - 1

    def _spread(self, direct: Sequence[int]) -> tuple[list[int], list[int]]:
        spoilers, upstream = list(direct), [0] * len(direct)
        for position, instruction in enumerate(self.instructions if self.faults else ()):
            for source in instruction.inputs:
                upstream[position] |= spoilers[source]
            if self._assertions and instruction.op.is_call:
                upstream[position] |= self._assertions & self._before(position)
            if instruction.replaces is not None and instruction.writes_state:
                # A tensor that was made after the failure is an activation, and no part of the model's state.
                upstream[position] |= (
                    self.step_enders & self._before(position) & ~self._before(self._first_versions[position])
                )
            # A collective runs whatever its data is, since other ranks wait for it. Only a lost token stops it.
            spoilers[position] |= (
                spoilers[instruction.inputs[0]] if instruction.op.name == COLLECTIVE else upstream[position]
            )
        return spoilers, upstream

    def version_left(self, position: int, failed: int) -> int:
        """The latest version of a value's tensor that the `failed` faults spare, or else its first version."""
        while self.spoilers[position] & failed and (earlier := self.instructions[position].replaces) is not None:
            position = earlier
        return position

    def rollbacks(self, position: int) -> dict[int, int]:
        """The versions that a value's tensor goes back to if earlier writes are undone, by fault and latest first."""
        versions: dict[int, int] = {}
        faults, write = (
            self.spoilers[position] & ~self._before(self._first_versions[position]),
            self.instructions[position].replaces,
        )
        while write is not None and (earlier := self.instructions[write].replaces) is not None:
            if not (faults := faults & self._before(write)):
                break
            if faults & ~self.spoilers[write]:
                versions[faults] = earlier
            write = earlier
        return versions

    def can_lose(self, position: int) -> bool:
        """Whether failures could leave a value's tensor with no value at all."""
        return bool(self.spoilers[self.version_left(position, -1)])
