"""Python numbers as inputs of the graph."""

from typing import Any

import torch

from lazyxla._graph.node import Node, Op
from lazyxla._graph.numbers import Binding, number_op

DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Table = dict[type, Op]

ARGUMENT: Table = {kind: number_op(dtype, Binding.NEVER) for kind, dtype in DTYPES.items()}
CONSTANT_INTEGER: Table = ARGUMENT | {int: number_op(torch.int64, Binding.AT_FIRST)}
CONSTANT_IF_SIMPLE: Table = {kind: number_op(dtype, Binding.IF_SIMPLE) for kind, dtype in DTYPES.items()}

SEED = number_op(torch.int64, Binding.SEED)
_UNSIGNED = number_op(torch.uint64, Binding.NEVER)
_INT64_END = 1 << 63


def number(value: Any, table: Table = ARGUMENT) -> Node:
    kind = type(value)
    if kind is int and value >= _INT64_END:
        # Integers are packed as int64, and this one is cast back on the device.
        return Node(_UNSIGNED, (), value - 2 * _INT64_END)
    return Node(table[kind], (), value)
