"""Which inputs of a program give their buffers to its outputs."""

from collections import defaultdict
from collections.abc import Sequence

from lazyxla._backend import platform, sharded
from lazyxla._ir.cut import Cut, Step
from lazyxla._ir.node import Op, Spec

#: A program is compiled again once this many launches in a row have held other inputs than it was compiled for.
_PATIENCE = 4
#: Less than this, copied or allocated in vain at each launch, is not worth a compile.
_WORTH_A_COMPILE = 1 << 20


def pairs(cut: Cut, steps: Sequence[Step]) -> dict[int, int]:
    """Pairs outputs with inputs of their type: the value that each overwrote, or else any that nothing holds.

    An overwritten value is paired even if something holds it now, as a fresh copy of the model does. That is copied
    at the launch, and the next step is in place again.
    """
    paired, free = {}, dict.fromkeys(cut.arrays)
    for output in cut.outputs:
        first = output
        while (earlier := steps[first].replaces) is not None:
            first = earlier
        if first in free and _can_take_over(steps[output].op, steps[first].op):
            paired[output] = first
            del free[first]
    if platform.is_spmd():
        return paired  # XLA chooses the other outputs' shardings, so no input is known to fit.
    spare: defaultdict[Spec, list[int]] = defaultdict(list)
    for slot in reversed(free):
        if not cut.held[slot]:
            spare[steps[slot].op.spec].append(slot)
    for output in cut.outputs:
        if output not in paired and (donors := spare[steps[output].op.spec]):
            paired[output] = donors.pop()
    return paired


def _can_take_over(output: Op, donor: Op) -> bool:
    placement = sharded.declared(output)
    return output.spec == donor.spec and (not placement or sharded.data_op(donor.data, placement) is donor)


class Watch:
    """Notices that what the program holds at its launches is no longer what it held at the compile."""

    def __init__(self, cut: Cut, donors: Sequence[int]) -> None:
        self._inputs = cut.leaves
        self._held, self._donors = cut.held[: self._inputs], set(donors)
        self._streak = 0

    def calls_for_a_compile(self, cut: Cut, steps: Sequence[Step]) -> bool:
        self._streak = 0 if cut.held[: self._inputs] == self._held else self._streak + 1
        if self._streak != _PATIENCE:
            return False
        changed = self._donors.symmetric_difference(pairs(cut, steps).values())
        return sum(steps[slot].op.spec.nbytes for slot in changed) >= _WORTH_A_COMPILE
