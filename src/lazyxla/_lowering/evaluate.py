"""Runs the lowerings of a graph's ops on JAX values, skipping the writes that a failed check spoils."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._ir.fallout import Fallout, Fault
from lazyxla._ir.graph import Graph
from lazyxla._ir.numbers import SEED_STEP
from lazyxla._ir.op import PICK, SEED
from lazyxla._lowering import fusion, rounding
from lazyxla._lowering.channel_order import keep_channels_last
from lazyxla._lowering.context import Check, Context, any_failed
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._lowering.trace import lowered


class Evaluation:
    """One pass over a graph, inside a trace of JAX's."""

    def __init__(self, graph: Graph, options: CompileOptions, stop: Array | None = None) -> None:
        """`stop` says, for the body of a loop or a region, whether a check outside it has failed."""
        graph = keep_channels_last(graph, options)
        self._graph, self._instructions, self._stop = graph, graph.instructions, stop
        self._lowered = {position: lowered(graph.ops[position], options) for position in graph.calls}
        checked = [position for position, function in self._lowered.items() if function.checks]
        #: Has a fault for each op with checks.
        self.fallout = Fallout(
            graph, [Fault(position, (position,), graph.ops[position].is_assertion) for position in checked]
        )
        #: For each of those faults, its checks and their reports.
        self.findings: list[list[tuple[Check, Array]]] = []
        self._values: dict[int, Array] = {}
        #: The results of the ops that have several, for their picks.
        self._tuples: dict[int, list[Array]] = {}
        #: The positions whose values must pass through `rounding.settle` before an op reads them.
        self._open: set[int] = set()
        self._settled: dict[int, Array] = {}
        self._flags: dict[int, Array] = {}

    def run(self, leaves: dict[int, Array], outputs: Sequence[int]) -> list[Array]:
        """The values at the positions in `outputs`, given those of the leaves."""
        values = self._values = dict(leaves)
        stand_ins = self._stand_ins(outputs)
        guarded = {self._graph.call_behind(position) for position in stand_ins if self._skips_itself(position)}
        for position, instruction in enumerate(self._instructions):
            if instruction.op.name == PICK:
                whole, index = instruction.inputs[0], instruction.op.index
                self._keep(position, self._tuples[whole][index], self._lowered[whole].is_open[index])
            elif position in self._lowered:
                self._call(position, is_guarded=position in guarded)
            if position in stand_ins and not self._skips_itself(position):
                values[position] = lax.select(
                    self._flag(self.fallout.spoilers[position]), values[stand_ins[position]], values[position]
                )
        return list(map(self._output, outputs))

    def _output(self, position: int) -> Array:
        value = self._values[position]
        # Undoing the earlier writes to parts of a tensor would cost every step a copy of it.
        if not self._skips_itself(position):
            for faults, version in self.fallout.rollbacks(position).items():
                is_undone = self._flag(faults) & ~self._flag(self.fallout.spoilers[version])
                value = lax.select(is_undone, self._values[version], value)
        return value

    def _call(self, position: int, is_guarded: bool) -> None:
        instruction, function, upstream = (
            self._instructions[position],
            self._lowered[position],
            self.fallout.upstream[position],
        )
        stop = None
        if is_guarded:
            stop = self._flag(upstream)
        elif LOWERINGS[instruction.op.name].stoppable and (upstream or self._stop is not None):
            stop = self._flag(upstream) if self._stop is None else self._flag(upstream) | self._stop
        results, reports = function.call_unsettled(list(map(self._operand, instruction.inputs)), stop)
        if function.checks:
            self.findings.append(list(zip(function.checks, reports, strict=True)))
        if instruction.op.has_one_result:
            self._keep(position, results[0], function.is_open[0])
        else:
            self._tuples[position] = results

    def _keep(self, position: int, value: Array, is_open: bool) -> None:
        self._values[position] = value
        if is_open:
            self._open.add(position)

    def _operand(self, position: int) -> Array:
        """Settling here, and not where a value is made, spares the results that only leave the program."""
        if position in self._open and position not in self._settled:
            self._settled[position] = rounding.settle(self._values[position])
        return self._settled.get(position, self._values[position])

    def _flag(self, faults: int) -> Array:
        """Whether any check of these faults has failed."""
        # Each flag extends an earlier one, or a long chain of checked writes would grow with the square of its length.
        known, missing = faults, []
        while known and known not in self._flags:
            missing.append(known.bit_length() - 1)
            known ^= 1 << missing[-1]
        flag = self._flags[known] if known else jnp.asarray(False)
        for index in reversed(missing):
            known |= 1 << index
            flag = fusion.computed_once(any_failed([report for _, report in self.findings[index]], flag))
            self._flags[known] = flag
        return flag

    def _stand_ins(self, outputs: Sequence[int]) -> dict[int, int]:
        """For each write that must give way to an earlier version of its tensor when it is spoiled, that version.

        The earlier buffer is donated, so only the program itself can keep its value.
        """
        spoilers, stand_ins = self.fallout.spoilers, {}

        def falls_with(earlier: int, write: int) -> bool:
            return not spoilers[write] & ~spoilers[earlier]

        for position in outputs:
            while (
                spoilers[position]
                and position not in stand_ins
                and (earlier := self._instructions[position].replaces) is not None
            ):
                if falls_with(self.fallout.version_left(position, -1), position):
                    break  # No version would be left.
                # A run of writes that fail together needs one choice, at its end.
                while not (self._skips_itself(position) or self._skips_itself(earlier)) and falls_with(
                    earlier, position
                ):
                    if (before := self._instructions[earlier].replaces) is None:
                        break
                    earlier = before
                stand_ins[position], position = earlier, earlier
        return stand_ins

    def _skips_itself(self, position: int) -> bool:
        """Whether the op that makes this write can be told to give back the earlier value when it is spoiled."""
        call, earlier = self._graph.call_behind(position), self._instructions[position].replaces
        if call not in self._lowered or not LOWERINGS[self._instructions[call].op.name].skips_itself:
            return False
        inputs = self._instructions[call].inputs
        if call == position:
            return inputs[0] == earlier
        return earlier in inputs and self.fallout.spoilers[position] == self.fallout.upstream[call]


def call(
    graph: Graph, inputs: Sequence[Array], state: Array, ctx: Context
) -> tuple[list[Array], list[tuple[Check, Array]]]:
    """The subgraph's outputs, and its checks with their reports. `state` is the random state at its start."""
    leaves = {position: cast(x, x.dtype) for position, x in enumerate(inputs)}
    leaves |= {position: after_draws(state, op.index) for position, op in enumerate(graph.ops) if op.name == SEED}
    evaluation = Evaluation(graph, ctx.options, ctx.stop)
    outputs = evaluation.run(leaves, graph.outputs)
    return outputs, [finding for found in evaluation.findings for finding in found]


def after_draws(state: Array, draws: int | Array) -> Array:
    """The random state after this many random ops."""
    return cast(cast(state, jnp.uint64) + cast(draws, jnp.uint64) * jnp.uint64(SEED_STEP), jnp.int64)
