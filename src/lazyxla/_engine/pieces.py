"""Divides a cut that is not worth a program of its own, or cannot have one, into pieces that run one after another."""

from collections.abc import Callable, Collection, Iterator, Sequence
from weakref import ref

from lazyxla._engine.call_ops import split_call
from lazyxla._engine.cut import Cut
from lazyxla._engine.node import Node
from lazyxla._engine.tape import Tape
from lazyxla._ir.op import PICK, Op, Spec, leaf_op_of
from lazyxla._ir.padding import padding_of

#: So many tensors of a long `stack` are joined by one program.
_CHUNK = 8


class Piece:
    """Refers to its nodes weakly, so that they do not count as held when an earlier piece runs."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = list(map(ref, nodes))

    def pending(self) -> list[Node]:
        return [node for entry in self._nodes if (node := entry()) is not None and node.result is None]


def divide(cut: Cut, alone: Collection[int]) -> list[Piece]:
    """A piece for the op at each of these positions, and one for each stretch between them."""
    runs: list[list[Node]] = [[]]
    #: For each op with several results, its piece, which its picks join.
    homes: dict[Node, list[Node]] = {}
    for position, node in enumerate(cut.nodes):
        if node.result is not None:
            continue
        if node.op.name == PICK:
            homes[node.inputs[0]].append(node)
            continue
        if position in alone:
            runs.append([])
        homes[node] = runs[-1]
        runs[-1].append(node)
        if position in alone:
            runs.append([])
    return [Piece(nodes) for nodes in runs if nodes]


def shorten_list(piece: Piece, tape: Tape, run: Callable[[Piece], object]) -> None:
    """Reduces a `cat` or a `stack` of many tensors to a `cat` of two, by programs that serve lists of any length."""
    nodes = piece.pending()
    if len(nodes) != 1 or nodes[0].op.name not in ("aten::cat", "aten::stack") or padding_of(nodes[0].op):
        return
    (node,) = nodes
    result, dim = node.op.spec, node.op.args[1]
    assert isinstance(dim, int)
    dim %= len(result.shape)
    parts = [source for source in node.inputs if source.op.spec.nbytes]
    if len(parts) <= 2 or (len(parts) == _CHUNK and node.op.name == "aten::stack"):
        return

    def joining(name: str, group: Sequence[Node]) -> tuple[Op, list[Node]]:
        length = len(group) if name == "aten::stack" else sum(part.op.spec.shape[dim] for part in group)
        spec = Spec((*result.shape[:dim], length, *result.shape[dim + 1 :]), result.dtype)
        return split_call(name, (group, dim), [leaf_op_of(spec)])

    def joined(name: str, group: Sequence[Node]) -> Node:
        new = tape.add(*joining(name, group))
        run(Piece([new]))
        return new

    if node.op.name == "aten::stack":
        parts = [joined("aten::stack", group) for group in _chunks(parts)]
    while len(parts) > 2:
        parts = [joined("aten::cat", pair) for pair in zip(parts[::2], parts[1::2])] + parts[len(parts) // 2 * 2 :]
    if node.result is None:  # A failure may have taken it out of the graph.
        node.op, node.inputs = joining("aten::cat", parts)


def _chunks(parts: Sequence[Node]) -> Iterator[Sequence[Node]]:
    whole = len(parts) // _CHUNK * _CHUNK
    yield from (parts[start : start + _CHUNK] for start in range(0, whole, _CHUNK))
    yield from ([part] for part in parts[whole:])
