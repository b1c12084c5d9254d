"""Python numbers as inputs of the graph."""

import functools
import math
import sys
from bisect import bisect_left

import torch

from lazyxla._engine.node import Node
from lazyxla._ir.numbers import NumberRole, number_op
from lazyxla._ir.op import Number, Op

DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

#: For each type of number, its op.
Table = dict[type, Op]

ARGUMENT: Table = {kind: number_op(dtype, NumberRole.ARGUMENT) for kind, dtype in DTYPES.items()}
INDEX: Table = ARGUMENT | {int: number_op(torch.int64, NumberRole.INDEX)}
EXPONENT: Table = {kind: number_op(dtype, NumberRole.EXPONENT) for kind, dtype in DTYPES.items()}

SEED = number_op(torch.int64, NumberRole.SEED)
_UNSIGNED = number_op(torch.uint64, NumberRole.ARGUMENT)
_INT64_END = 1 << 63


def number(value: Number, table: Table = ARGUMENT) -> Node:
    """A leaf for a Python number. The table gives it its role."""
    if type(value) is int and value >= _INT64_END:
        # Integers are packed as int64, and this one is cast back on the device.
        return Node(_UNSIGNED, (), value - 2 * _INT64_END)
    return Node(table[type(value)], (), value)


def _limits() -> set[float]:
    """The numbers at which PyTorch starts or stops accepting an argument."""
    integers = [2**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
    floats = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e8m0fnu]
    floats += [torch.float16, torch.bfloat16, torch.float32]
    largest = [*integers, *(end - 1 for end in integers), *(torch.finfo(dtype).max for dtype in floats)]
    return {sign * limit for limit in (0, 1, *largest, sys.float_info.max) for sign in (1, -1)}


#: The last number of each range. A limit is a range of its own, since a check may or may not include it.
_RANGE_ENDS = sorted({end for limit in _limits() for end in (math.nextafter(limit, -math.inf), limit)})


@functools.lru_cache(1024)
def range_of(value: complex) -> int | tuple[object, object]:
    """Equal for two numbers that have the same sign and fit the same dtypes, such as 3 and 100, but not 256.

    It is part of a call's signature, so the CPU's kernel sees one number of each range, and refuses what it would
    refuse in any call. It is no part of the graph, so a new range compiles nothing.
    """
    if type(value) is complex:
        return range_of(value.real), range_of(value.imag)
    return bisect_left(_RANGE_ENDS, value) if value == value else -1  # type: ignore[call-overload]
