"""Python numbers as leaves of the graph. Their values are no part of the cache key."""

import enum
from typing import Any

from lazyxla._ir.node import NUMBER, Op, Spec, intern

#: What each random op adds to the state: SplitMix64's odd constant, which visits every state before it repeats.
SEED_STEP = 0x9E3779B97F4A7C15


class Binding(enum.Enum):
    """When a number is compiled in as a constant. One that is then seen to change becomes an argument."""

    NEVER = enum.auto()
    AT_FIRST = enum.auto()
    IF_SIMPLE = enum.auto()
    #: Never either. A function that is traced once and run often takes new ones each time.
    SEED = enum.auto()

    def starts_constant(self, value: Any) -> bool:
        if self is Binding.IF_SIMPLE:
            return bool(value.imag == 0 and abs(value) <= 4 and (2 * value.real) % 1 == 0)
        return self is Binding.AT_FIRST


def number_op(dtype: Any, binding: Binding) -> Op:
    return intern(NUMBER, (binding,), (Spec((), dtype, weak=True),))


def binding_of(op: Op) -> Binding:
    return op.args[0]
