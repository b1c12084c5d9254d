"""Makes the op of a call whose arguments mix nodes with constants, such as a loop or a collective."""

import functools
from collections.abc import Iterable, Sequence

from lazyxla._engine.node import Node
from lazyxla._ir.nested import map_to_tuples
from lazyxla._ir.op import Op, Spec, engine_op, leaf_op_of
from lazyxla._tables import TABLE_LIMIT


def split_call(name: str, args: Iterable[object], results: Sequence[Op]) -> tuple[Op, list[Node]]:
    """The op of a call, and its inputs: the nodes among `args`, which may be nested. `results` are leaf ops."""
    inputs: list[Node] = []

    def take(arg: object) -> object:
        if not isinstance(arg, Node):
            return arg
        inputs.append(arg)
        return _as_array(arg.op.leaf_op) if arg.op.spec.weak else arg.op.leaf_op

    return engine_op(name, map_to_tuples(take, args), *results), inputs


@functools.lru_cache(TABLE_LIMIT)
def _as_array(number: Op) -> Op:
    """These ops promote no types, so a Python number is an array like any other to them."""
    return leaf_op_of(Spec((), number.spec.dtype))
