"""Runs the lowerings of a graph's steps on JAX values."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._graph.cut import Step, is_leaf
from lazyxla._graph.node import PICK
from lazyxla._graph.numbers import SEED_STEP
from lazyxla._graph.subgraph import Subgraph
from lazyxla._lowering.context import Check
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.trace import lowered

Findings = list[tuple[Check, Array]]


def evaluate(steps: Sequence[Step], values: dict[int, Any], platform: str) -> Findings:
    """Fills in `values`, which has those of the leaves."""
    findings: Findings = []
    for slot, (op, inputs) in enumerate(steps):
        if op.name == PICK:
            values[slot] = values[inputs[0]][op.args[0]]
        elif not is_leaf(op):
            function = lowered(op, platform)
            results, found = function.call(*(values[source] for source in inputs))
            values[slot] = results if op.spec is None else results[0]
            findings += zip(function.checks, found)
    return findings


def call(graph: Subgraph, inputs: Sequence[Array], state: Array, platform: str) -> tuple[list[Array], Findings]:
    """The subgraph's outputs. `state` is the random state at its start."""
    values = {slot: cast(x, x.dtype) for slot, x in enumerate(inputs)}
    values |= {slot: after_draws(state, draw) for slot, draw in graph.seeds}
    findings = evaluate(graph.steps, values, platform)
    return [values[slot] for slot in graph.outputs], findings


def after_draws(state: Array, draws: Any) -> Array:
    return cast(cast(state, jnp.uint64) + cast(draws, jnp.uint64) * jnp.uint64(SEED_STEP), jnp.int64)
