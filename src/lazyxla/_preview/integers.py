"""Works out a previewed program's small integer results on the host, taking every float to be zero.

Libraries steer by such values: a length, whether `generate` is done, the size of a pickle for the other ranks.
With zeros there they would fail, or never end.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lazyxla._backend.devices import HostArray
from lazyxla._ir.graph import Graph
from lazyxla._ir.nested import flatten
from lazyxla._ir.op import COLLECTIVE, NUMBER, PICK, SHARD, Op
from lazyxla._lowering.dtypes import TO_NUMPY
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.trace import LoweredOp, jax_scope

_MOST_ELEMENTS = 1 << 20
_ON_THE_HOST = CompileOptions("cpu", checks_values=False)


def is_kept(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether an array of this type keeps its values in a preview."""
    return dtype.kind in "biu" and math.prod(shape) <= _MOST_ELEMENTS


def _gives_kept_values(op: Op) -> bool:
    return op.name == NUMBER or all(is_kept(spec.shape, TO_NUMPY[spec.dtype]) for spec in flatten(op.outs))


class IntegerPart:
    """The ops of a graph that lead from small integers to its small integer results."""

    def __init__(self, graph: Graph) -> None:
        self._instructions, needed, calls = graph.instructions, set(graph.outputs), set(graph.calls)
        self._steps: list[int] = []
        for position, (op, inputs, *_) in reversed(list(enumerate(self._instructions))):
            if position not in needed or not _gives_kept_values(op):
                continue
            if op.name == PICK or (position in calls and all(_gives_kept_values(graph.ops[x]) for x in inputs)):
                self._steps.insert(0, position)
                needed.update(inputs)

    def run(self, leaves: Mapping[int, HostArray]) -> dict[int, Any]:
        """The values by position. Those that are missing, here as in `leaves`, are zeros."""
        values: dict[int, Any] = dict(leaves)
        for position in self._steps:
            op, inputs, *_ = self._instructions[position]
            if op.name != PICK:
                results = _apply(op, [self._value(values, source) for source in inputs])
                values[position] = results[0] if op.has_one_result else results
            elif inputs[0] in values:
                values[position] = values[inputs[0]][op.index]
        return values

    def _value(self, values: Mapping[int, HostArray], position: int) -> HostArray:
        spec = self._instructions[position].op.spec
        return values[position] if position in values else np.zeros(spec.shape, TO_NUMPY[spec.dtype])


def _apply(op: Op, inputs: list[Any]) -> list[HostArray]:
    if op.name == SHARD:
        return inputs[:1]
    if op.name == COLLECTIVE:
        return _among_equal_ranks(op, *inputs[:2])
    with jax_scope(_ON_THE_HOST):
        return list(map(np.asarray, _for_the_host(op).call_unsettled(inputs, None)[0]))


@functools.lru_cache(1024)
def _for_the_host(op: Op) -> LoweredOp:
    return LoweredOp(op.name, op.args, op.outs, _ON_THE_HOST)


def _among_equal_ranks(op: Op, token: Any, x: Any) -> list[HostArray]:
    """The result, the next token and the culprit of a collective, if every rank sends what this one does."""
    arguments: tuple[Any, ...] = op.args
    kind, options, group, _ = arguments[-4:]
    own = x[group.position] if kind in ("reduce_scatter", "all_to_all") else x
    result = own * group.size if options[:1] == ("sum",) else own
    return [np.broadcast_to(result, flatten(op.outs)[0].shape).astype(x.dtype), token + 1, np.array(-1)]
