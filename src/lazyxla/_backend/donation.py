"""Which inputs of a program give their buffers to its outputs, so that a weight is updated in place."""

from collections import defaultdict
from collections.abc import Sequence

from lazyxla._backend import sharded
from lazyxla._ir.graph import Graph
from lazyxla._ir.op import Op, Spec
from lazyxla._lowering.options import CompileOptions

#: A program is compiled again once this many launches in a row have held other inputs than it was compiled for.
_PATIENCE = 4
#: Less than this, copied or allocated in vain at each launch, is not worth a compile.
_WORTH_A_COMPILE = 1 << 20


def choose_donors(graph: Graph, held: Sequence[bool], options: CompileOptions) -> dict[int, int]:
    """For each output that gets one, an input of its type: the value that it overwrote, or else any that is not held.

    An overwritten value is a donor even if something holds it now, as a fresh copy of the model does. The launch then
    donates a copy, and the next step is in place again.
    """
    donors, free = {}, dict.fromkeys(graph.arrays)
    for output in graph.outputs:
        first = output
        while (earlier := graph.instructions[first].replaces) is not None:
            first = earlier
        if first in free and _can_take_over(graph.ops[output], graph.ops[first]):
            donors[output] = first
            del free[first]
    if options.is_partitioned:
        return donors  # XLA chooses the other outputs' shardings, so no input is known to fit.
    spare: defaultdict[Spec, list[int]] = defaultdict(list)
    for position in reversed(free):
        if not held[position]:
            spare[graph.ops[position].spec].append(position)
    for output in graph.outputs:
        if output not in donors and (candidates := spare[graph.ops[output].spec]):
            donors[output] = candidates.pop()
    return donors


def _can_take_over(output: Op, donor: Op) -> bool:
    placement = sharded.declared(output)
    return output.spec == donor.spec and (not placement or sharded.placed_op(donor.leaf_op, placement) is donor)


class DonorWatch:
    """Notices that the user holds other inputs at a program's launches than at its compile."""

    def __init__(self, graph: Graph, held: Sequence[bool], options: CompileOptions) -> None:
        self._graph, self._options, self._held = graph, options, held
        self._streak = 0

    def calls_for_a_compile(self, held: Sequence[bool]) -> bool:
        """Takes note of a launch, and says whether other donors would now save enough to compile again."""
        self._streak = 0 if held == self._held else self._streak + 1
        if self._streak != _PATIENCE:
            return False
        before, now = (set(choose_donors(self._graph, each, self._options).values()) for each in (self._held, held))
        return sum(self._graph.ops[position].spec.nbytes for position in before ^ now) >= _WORTH_A_COMPILE
