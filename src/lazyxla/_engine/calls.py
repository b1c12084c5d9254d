"""Records the engine's own ops, such as a loop or a collective."""

from collections.abc import Iterable, Sequence

from lazyxla._engine.call_ops import split_call
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._ir.op import Op


def record_call(name: str, args: Iterable[object], results: Sequence[Op]) -> list[Node]:
    """Records the call that `split_call` describes, and returns a node for each result."""
    return engine.record_all(*split_call(name, args, results))
