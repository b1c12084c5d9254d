"""The pending nodes, in the order in which they were recorded."""

import weakref
from collections.abc import Collection, Sequence
from itertools import repeat
from weakref import ref

from lazyxla._diagnostics import places
from lazyxla._diagnostics.events import listeners
from lazyxla._diagnostics.places import Place
from lazyxla._engine.node import Node
from lazyxla._ir.op import GRADIENT_OF, PICK, Op


class Tape:
    """Holds its nodes weakly, so work whose result the user's program has dropped vanishes from it.

    Adding takes no lock: appending to a list is atomic, and a cut only touches the part that it saw.
    """

    def __init__(self) -> None:
        self.entries: list[ref[Node]] = []
        #: Pending nodes with no result. Nothing else holds them, and they run with the next program.
        self.assertions: list[Node] = []
        #: The line that recorded each node, while `explain` or another listener wants to know.
        self.places: weakref.WeakKeyDictionary[Node, Place | None] = weakref.WeakKeyDictionary()

    def __len__(self) -> int:
        """The number of entries, which may include dead and computed nodes until `pending` is next called."""
        return len(self.entries)

    def add(self, op: Op, inputs: Sequence[Node]) -> Node:
        """The node of an op with one result."""
        node = Node(op, inputs)
        self.entries.append(ref(node))
        if listeners:
            self.places[node] = places.current()
        return node

    def add_with_picks(self, op: Op, inputs: Sequence[Node]) -> list[Node]:
        """A node for each result of an op that has several, or none."""
        call = Node(op, inputs)
        picks = list(map(Node, op.picks, repeat((call,))))
        if not picks:
            self.assertions.append(call)
        # In one step, so that no cut sees the node without its picks.
        self.entries.extend([ref(call), *map(ref, picks)])
        if listeners:
            self.places[call] = places.current()
        return picks

    def pending(self) -> list[Node]:
        """The live nodes that have not run, inputs first. Forgets the others."""
        seen = self.entries[:]
        nodes = [node for entry in seen if (node := entry()) is not None and node.result is None]
        if len(nodes) < len(seen):
            self.entries[: len(seen)] = list(map(ref, nodes))
        return nodes

    def since(self, length: int) -> list[Node]:
        """The live nodes added since the tape had this length. If it has been cut since then, some may be missing."""
        return [node for entry in self.entries[length:] if (node := entry()) is not None]

    def needed_for_a_read(self, targets: Sequence[Node]) -> list[Node]:
        """The pending nodes that `targets` and the assertions need, inputs first."""
        nodes = self.pending()
        needed = set(needed_by([*targets, *self.assertions], nodes, to_run=True))
        if last_write := max((node.serial for node in needed if node.writes_state), default=0):
            # An optimizer that reads its own count must not have it advanced if the backward pass has failed.
            passes = [node for node in nodes if node.op.name == GRADIENT_OF and node.serial < last_write]
            needed.update(needed_by(passes, nodes, to_run=True))
        # An op's other results come with it, or it would have to run again for them.
        while picks := [x for x in nodes if x not in needed and x.op.name == PICK and x.inputs[0] in needed]:
            needed.update(picks)
            if not (earlier := [pick.replaces for pick in picks if pick.replaces and pick.replaces.result is None]):
                break
            needed.update(needed_by(earlier, nodes, to_run=True))
        return [node for node in nodes if node in needed]

    def forget_finished_assertions(self) -> None:
        seen = len(self.assertions)
        self.assertions[:seen] = [node for node in self.assertions[:seen] if node.result is None]

    def take_assertions(self, start: int) -> list[Node]:
        """Removes and returns the assertions from this index on, which a traced function runs itself."""
        taken = self.assertions[start:]
        del self.assertions[start:]
        return taken

    def clear(self) -> None:
        self.entries.clear()
        self.assertions.clear()


def needed_by(roots: Collection[Node], nodes: Sequence[Node], to_run: bool = False) -> list[Node]:
    """Those of `nodes`, which come inputs first, that `roots` are or need. To run, a write needs what it replaces."""
    needed = set(roots)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.sources if to_run else node.inputs)
    return [node for node in nodes if node in needed]
