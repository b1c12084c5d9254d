"""Takes out of the pending graph what depends on a failure, by the rules of `_ir.fallout`. Call it under the lock."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from lazyxla._engine.cut import Cut
from lazyxla._engine.failures import Failure, FailureLog, Fate
from lazyxla._engine.node import Node
from lazyxla._engine.tape import Tape
from lazyxla._ir.fallout import Fallout, Fault
from lazyxla._ir.nested import flatten, map_to_tuples
from lazyxla._ir.op import COLLECTIVE, CONVERT, Like, Spec, engine_op, intern


def discard_spoiled(
    tape: Tape, log: FailureLog, raising: Collection[Failure], blamed: Mapping[Node, Failure]
) -> list[Failure]:
    """Skips the spoiled writes, and marks the spoiled new results as lost.

    Args:
        raising: failures that are about to be raised, which ends the user's step. So they also spoil what uses a
            value that they left out of date.
        blamed: pending nodes that cannot run.

    Returns:
        A new failure for each that had been raised, and whose lost result the program has used again since.
    """
    cut = Cut(tape.pending(), tape)
    spoiled: defaultdict[Failure, list[int]] = defaultdict(list, {failure: [] for failure in raising})
    renewed: dict[Failure, Failure] = {}
    first_uses = {source: node.serial for node in reversed(cut.nodes) for source in node.inputs}
    for position, node in enumerate(cut.nodes):
        if node in blamed:
            spoiled[blamed[node]].append(position)
        elif node in first_uses and (fate := node.fate):
            for failure in fate.errors() if node.is_lost else [each for each in fate.failures if each in raising]:
                if not failure.is_unreported and failure not in renewed:
                    renewed[failure] = log.add(Failure(failure.kind, failure.message, first_uses[node]))
                spoiled[renewed.get(failure, failure)].append(position)

    ordered = sorted(spoiled, key=lambda failure: failure.serial)
    faults = [Fault(x.serial, spoiled[x], x.is_assertion and x in raising, ends_step=x in raising) for x in ordered]
    if skipped := _discard(cut.nodes, Fallout(cut.graph, faults, [node.serial for node in cut.nodes]), ordered):
        log.note_skipped(range(min(skipped), max(skipped) + 1))
    tape.forget_finished_assertions()
    return list(renewed.values())


def _discard(nodes: list[Node], fallout: Fallout, faults: list[Failure]) -> list[int]:
    """Returns the serial numbers of the skipped writes of modules and optimizers."""
    skipped = []
    for position, node in enumerate(nodes):
        if node.result is not None:
            continue
        if spoilers := fallout.spoilers[position]:
            behind = tuple(failure for index, failure in enumerate(faults) if spoilers >> index & 1)
            if node.writes_state:
                skipped.append(node.serial)
            # Inputs come first, so a spoiled earlier version has already given way to its own.
            earlier = nodes[min(versions)] if (versions := fallout.rollbacks(position).values()) else node.replaces
            if earlier is None or earlier.is_lost:
                node.lose(behind)
            else:
                _keep_earlier(node, earlier, Fate(behind, has_value=True))
        elif node.op.name == COLLECTIVE and fallout.upstream[position]:
            _leave_only_the_token(node)
        elif node.replaces is not None and node.replaces.is_lost:
            node.replaces = None
    return skipped


def _keep_earlier(write: Node, earlier: Node, fate: Fate) -> None:
    """Makes a write give the value that its tensor had before."""
    if earlier.result is None:
        leaf_op = write.op.leaf_op
        write.op, write.inputs, write.verdict = engine_op(CONVERT, (leaf_op,), leaf_op), (earlier,), fate
    else:
        # No copy, since the failure may be a lack of memory.
        earlier.buffer.is_shared = True
        write.resolve(earlier.op, replace(earlier.buffer, run=None, output=0), fate)


def _leave_only_the_token(collective: Node) -> None:
    """A collective with no data tells the other ranks, who wait for it, that this rank has failed."""
    token, x, after, tag, *constants = collective.op.args
    without_data = map_to_tuples(lambda arg: Like(arg) if isinstance(arg, Spec) else arg, (x, after))
    collective.op = intern(COLLECTIVE, (token, *without_data, tag, *constants), collective.op.outs)
    collective.inputs = collective.inputs[:1] if tag is None else (collective.inputs[0], collective.inputs[-1])


def largest_node(cut: Cut, needed_bytes: int | None) -> Node:
    """The node to blame for a program that does not fit: a temporary value, unless the outputs are most of it."""

    def size(node: Node) -> int:
        return sum(spec.nbytes for spec in flatten(node.op.outs))

    earlier_versions = {node.replaces for node in cut.nodes}
    unheld = [node for node, is_held in zip(cut.nodes, cut.held) if not is_held and node.result is None]
    temporary = [node for node in unheld if node not in earlier_versions]
    new_outputs = [cut.nodes[position] for position in cut.graph.outputs if cut.nodes[position].replaces is None]
    candidates = new_outputs if needed_bytes and 2 * sum(map(size, new_outputs)) > needed_bytes else temporary
    return max(candidates or cut.pending, key=size)
