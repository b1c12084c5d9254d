"""Runs the lowerings of a graph's steps on JAX values."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._graph.cut import Step, is_leaf
from lazyxla._graph.node import PICK
from lazyxla._graph.numbers import SEED_STEP
from lazyxla._graph.subgraph import Subgraph
from lazyxla._lowering import rounding
from lazyxla._lowering.context import Check, Context, Options
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.trace import lowered

Findings = list[tuple[Check, Array]]


def evaluate(steps: Sequence[Step], values: dict[int, Any], platform: str, options: Options) -> Findings:
    """Fills in `values`, which has those of the leaves."""
    findings: Findings = []
    # For each slot, which of its results are still to be settled. A result that no op reads never is.
    unsettled: dict[int, Sequence[bool]] = {}
    settled: dict[int, Array] = {}

    def operand(slot: int) -> Array:
        if slot not in settled:
            settled[slot] = rounding.settle(values[slot]) if any(unsettled.get(slot, ())) else values[slot]
        return settled[slot]

    for slot, (op, inputs) in enumerate(steps):
        if op.name == PICK:
            values[slot] = values[inputs[0]][op.args[0]]
            unsettled[slot] = [unsettled[inputs[0]][op.args[0]]]
        elif not is_leaf(op):
            function = lowered(op, platform, options)
            results, found = function.function(*map(operand, inputs))
            unsettled[slot] = function.is_open or ()
            values[slot] = results if op.spec is None else results[0]
            findings += zip(function.checks, found)
    return findings


def call(graph: Subgraph, inputs: Sequence[Array], state: Array, ctx: Context) -> tuple[list[Array], Findings]:
    """The subgraph's outputs. `state` is the random state at its start."""
    values = {slot: cast(x, x.dtype) for slot, x in enumerate(inputs)}
    values |= {slot: after_draws(state, draw) for slot, draw in graph.seeds}
    findings = evaluate(graph.steps, values, ctx.platform, ctx.options)
    return [values[slot] for slot in graph.outputs], findings


def after_draws(state: Array, draws: Any) -> Array:
    return cast(cast(state, jnp.uint64) + cast(draws, jnp.uint64) * jnp.uint64(SEED_STEP), jnp.int64)
