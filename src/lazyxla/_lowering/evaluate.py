"""Runs the lowerings of a graph's steps on JAX values, skipping the writes that a failed check spoils."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._ir.cut import Step, call_behind, is_leaf
from lazyxla._ir.fallout import Cause, Fallout
from lazyxla._ir.node import PICK
from lazyxla._ir.numbers import SEED_STEP
from lazyxla._ir.subgraph import Subgraph
from lazyxla._lowering import fusion, rounding
from lazyxla._lowering.context import Check, Context, Options, any_failed
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import OP_RULES
from lazyxla._lowering.trace import lowered


class Evaluation:
    """One pass over a graph, inside a trace of JAX's."""

    def __init__(self, steps: Sequence[Step], platform: str, options: Options, stop: Array | None = None) -> None:
        """`stop` says, for the body of a loop or a region, whether a check outside it has failed."""
        self._steps, self._stop = steps, stop
        calls = ((slot, step.op) for slot, step in enumerate(steps) if step.op.name != PICK and not is_leaf(step.op))
        self._lowered = {slot: lowered(op, platform, options) for slot, op in calls}
        checked = [slot for slot, function in self._lowered.items() if function.checks]
        #: Has a cause for each op with checks.
        self.fallout = Fallout(steps, [Cause(slot, (slot,), steps[slot].op.is_assertion) for slot in checked])
        #: For each of those causes, its checks and their reports.
        self.findings: list[list[tuple[Check, Array]]] = []
        self._values: dict[int, Any] = {}
        #: The slots whose values must pass through `rounding.settle` before an op reads them.
        self._open: set[int] = set()
        self._settled: dict[int, Array] = {}
        self._flags: dict[int, Array] = {}

    def run(self, leaves: dict[int, Any], outputs: Sequence[int]) -> list[Array]:
        values = self._values = dict(leaves)
        stand_ins = self._stand_ins(outputs)
        guarded = {call_behind(self._steps, slot) for slot in stand_ins if self._skips_itself(slot)}
        for slot, step in enumerate(self._steps):
            if step.op.name == PICK:
                whole, index = step.inputs[0], step.op.args[0]
                self._keep(slot, values[whole][index], self._lowered[whole].is_open[index])
            elif slot in self._lowered:
                self._call(slot, is_guarded=slot in guarded)
            if slot in stand_ins and not self._skips_itself(slot):
                values[slot] = lax.select(
                    self._flag(self.fallout.spoilers[slot]), values[stand_ins[slot]], values[slot]
                )
        return list(map(self._output, outputs))

    def _output(self, slot: int) -> Array:
        value = self._values[slot]
        # Undoing the earlier writes to parts of a tensor would cost every step a copy of it.
        if not self._skips_itself(slot):
            for causes, version in self.fallout.rollbacks(slot).items():
                is_undone = self._flag(causes) & ~self._flag(self.fallout.spoilers[version])
                value = lax.select(is_undone, self._values[version], value)
        return value

    def _call(self, slot: int, is_guarded: bool) -> None:
        step, function, upstream = self._steps[slot], self._lowered[slot], self.fallout.upstream[slot]
        stop = None
        if is_guarded:
            stop = self._flag(upstream)
        elif OP_RULES[step.op.name].stoppable and (upstream or self._stop is not None):
            stop = self._flag(upstream) if self._stop is None else self._flag(upstream) | self._stop
        results, reports = function.call_unsettled(list(map(self._operand, step.inputs)), stop)
        if function.checks:
            self.findings.append(list(zip(function.checks, reports, strict=True)))
        if step.op.spec is None:
            self._values[slot] = results
        else:
            self._keep(slot, results[0], function.is_open[0])

    def _keep(self, slot: int, value: Array, is_open: bool) -> None:
        self._values[slot] = value
        if is_open:
            self._open.add(slot)

    def _operand(self, slot: int) -> Array:
        """Settling here, and not where a value is made, spares the results that only leave the program."""
        if slot in self._open and slot not in self._settled:
            self._settled[slot] = rounding.settle(self._values[slot])
        return self._settled.get(slot, self._values[slot])

    def _flag(self, causes: int) -> Array:
        """Whether any check of these causes has failed."""
        # Each flag extends an earlier one, or a long chain of checked writes would grow with the square of its length.
        known, missing = causes, []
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

        for slot in outputs:
            while spoilers[slot] and slot not in stand_ins and (earlier := self._steps[slot].replaces) is not None:
                if falls_with(self.fallout.version_left(slot, -1), slot):
                    break  # No version would be left.
                # A run of writes that fail together needs one choice, at its end.
                while not (self._skips_itself(slot) or self._skips_itself(earlier)) and falls_with(earlier, slot):
                    if (before := self._steps[earlier].replaces) is None:
                        break
                    earlier = before
                stand_ins[slot], slot = earlier, earlier
        return stand_ins

    def _skips_itself(self, slot: int) -> bool:
        """Whether the op that makes this write can be told to give back the earlier value when it is spoiled."""
        call, earlier = call_behind(self._steps, slot), self._steps[slot].replaces
        if call not in self._lowered or not OP_RULES[self._steps[call].op.name].skips_itself:
            return False
        inputs = self._steps[call].inputs
        if call == slot:
            return inputs[0] == earlier
        return earlier in inputs and self.fallout.spoilers[slot] == self.fallout.upstream[call]


def call(
    graph: Subgraph, inputs: Sequence[Array], state: Array, ctx: Context
) -> tuple[list[Array], list[tuple[Check, Array]]]:
    """The subgraph's outputs, and its checks with their reports. `state` is the random state at its start."""
    leaves = {slot: cast(x, x.dtype) for slot, x in enumerate(inputs)}
    leaves |= {slot: after_draws(state, draw) for slot, draw in graph.seeds}
    evaluation = Evaluation(graph.steps, ctx.platform, ctx.options, ctx.stop)
    outputs = evaluation.run(leaves, graph.outputs)
    return outputs, [finding for found in evaluation.findings for finding in found]


def after_draws(state: Array, draws: Any) -> Array:
    return cast(cast(state, jnp.uint64) + cast(draws, jnp.uint64) * jnp.uint64(SEED_STEP), jnp.int64)
