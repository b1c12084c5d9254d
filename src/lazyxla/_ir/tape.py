"""The pending nodes, in the order in which they were recorded.

The tape holds its nodes weakly, so work whose result the program has dropped vanishes from it.
Recording takes no lock: appending to a list is atomic, and a cut only touches the part that it saw.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any
from weakref import ref

from lazyxla._ir.node import GRADIENT_OF, Node, Op
from lazyxla._ir.subgraph import needed_by

_entries: list[ref[Node]] = []
#: The op of each node recorded since the last step, dead ones included.
history: list[Op] = []
#: Nodes with no result, which exist to check their inputs and run with the next program.
effects: list[Node] = []

#: `on_long_history` is called before each op that is recorded while `history` is this long.
watch_from = 0
on_long_history: Callable[[Op], Any] = id
#: Replaced while someone wants to know where each node was recorded.
make_node: Callable[[Op, Sequence[Node]], Node] = Node


def record(op: Op, inputs: Sequence[Node]) -> Node:
    if len(history) >= watch_from:
        on_long_history(op)
    node = make_node(op, inputs)
    _entries.append(ref(node))
    history.append(op)
    return node


def record_all(op: Op, inputs: Sequence[Node]) -> list[Node]:
    """Records an op with any number of results, and returns a node for each."""
    if op.spec is not None:
        return [record(op, inputs)]
    if len(history) >= watch_from:
        on_long_history(op)
    whole = (make_node(op, inputs),)
    picks = list(map(Node, op.picks, repeat(whole)))
    if not picks:
        effects.extend(whole)
    # In one step, so that no cut sees the node without its picks.
    _entries.extend([ref(whole[0]), *map(ref, picks)])
    history.append(op)
    return picks


def pending() -> list[Node]:
    """The live nodes that have not run, inputs first. Forgets the others."""
    seen = _entries[:]
    nodes = [node for entry in seen if (node := entry()) is not None and node.value is None]
    if len(nodes) < len(seen):
        _entries[: len(seen)] = list(map(ref, nodes))
    return nodes


def forget_finished_effects() -> None:
    seen = len(effects)
    effects[:seen] = [node for node in effects[:seen] if node.value is None]


def clear() -> None:
    _entries.clear()
    effects.clear()


def position() -> int:
    return len(_entries)


def since(start: int) -> list[Node]:
    """The live nodes recorded after a `position`. If the graph has been cut since then, some may be missing."""
    return [node for entry in _entries[start:] if (node := entry()) is not None]


def is_empty() -> bool:
    return not _entries


def ancestors(targets: Sequence[Node]) -> list[Node]:
    """The pending nodes that `targets` and the effects need, inputs first."""
    nodes = pending()
    needed = set(needed_by([*targets, *effects], nodes, to_run=True))
    if last_write := max((node.serial for node in needed if node.writes_state), default=0):
        # An optimizer that reads its own count must not have it advanced if the backward pass has failed.
        passes = [node for node in nodes if node.op.name == GRADIENT_OF and node.serial < last_write]
        needed.update(needed_by(passes, nodes, to_run=True))
    # An op's other results come with it, or it would have to run again for them.
    while picks := [node for node in nodes if node not in needed and _is_pick(node) and node.inputs[0] in needed]:
        needed.update(picks)
        if not (earlier := [pick.replaces for pick in picks if pick.replaces and pick.replaces.value is None]):
            break
        needed.update(needed_by(earlier, nodes, to_run=True))
    return [node for node in nodes if node in needed]


def _is_pick(node: Node) -> bool:
    return len(node.inputs) == 1 and node.inputs[0].op.spec is None
