"""Python numbers as leaves of the graph. Their values are no part of the graph, so a new value compiles nothing."""

import enum

import torch

from lazyxla._ir.op import NUMBER, Number, Op, Spec, intern

#: What each random op adds to the state: SplitMix64's odd constant, which visits every state before it repeats.
SEED_STEP = 0x9E3779B97F4A7C15


class NumberRole(enum.Enum):
    """How a Python number, such as the 2 of `x ** 2`, reaches the compiled program.

    As an argument a number can change without a compile. As a constant it lets XLA simplify the op. A constant that is
    seen to change costs one more compile, and is an argument from then on.
    """

    #: A learning rate: always an argument.
    ARGUMENT = enum.auto()
    #: The i of `x[i]`: a constant at first.
    INDEX = enum.auto()
    #: The 2 of `x ** 2`: a constant at first, if it is a multiple of 0.5 in [-4, 4].
    EXPONENT = enum.auto()
    #: An argument, which a traced function must draw again at each call.
    SEED = enum.auto()


def number_op(dtype: torch.dtype, role: NumberRole) -> Op:
    return intern(NUMBER, (role,), (Spec((), dtype, weak=True),))


def starts_as_constant(op: Op, value: Number) -> bool:
    """Whether the first program of a graph has this number compiled in."""
    role = op.args[0]
    if role is NumberRole.EXPONENT:
        return value.imag == 0 and abs(value) <= 4 and (2 * value.real) % 1 == 0
    return role is NumberRole.INDEX
