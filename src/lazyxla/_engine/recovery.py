"""Takes out of the pending graph what depends on a failure, by the rules of `fallout`. Call it under the lock."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from lazyxla._backend import program
from lazyxla._engine import failures
from lazyxla._engine.failures import Failure, Fate
from lazyxla._engine.run import fate_of, is_lost, origin_with
from lazyxla._ir import tape
from lazyxla._ir.cut import Cut
from lazyxla._ir.fallout import Cause, Fallout
from lazyxla._ir.node import COLLECTIVE, CONVERT, GONE, Like, Node, Spec, flatten, intern, map_entries


def discard_spoiled(raising: Collection[Failure] = (), blamed: Mapping[Node, Failure] | None = None) -> list[Failure]:
    """Skips the spoiled writes, and marks the spoiled new results as lost.

    The failures in `raising` are about to be raised, which ends the user's step. So they also spoil what uses a value
    that they left out of date. `blamed` has pending nodes that cannot run.

    Returns a new failure for each that had been raised, and whose lost result the program has used again since.
    """
    cut = Cut(tape.pending())
    nodes = cut.nodes
    slots: defaultdict[Failure, list[int]] = defaultdict(list, {failure: [] for failure in raising})
    renewed: dict[Failure, Failure] = {}
    first_uses = {source: node.serial for node in reversed(nodes) for source in node.inputs}
    for slot, node in enumerate(nodes):
        if blamed and node in blamed:
            slots[blamed[node]].append(slot)
        elif node in first_uses and (fate := fate_of(node)):
            for failure in fate.errors() if is_lost(node) else filter(raising.__contains__, fate.failures):
                if failure not in failures.unreported and failure not in renewed:
                    renewed[failure] = failures.found(Failure(failure.kind, failure.message, first_uses[node]))
                slots[renewed.get(failure, failure)].append(slot)
    ordered = sorted(slots, key=lambda failure: failure.serial)
    causes = [
        Cause(each.serial, slots[each], each.is_assertion and each in raising, each in raising) for each in ordered
    ]
    _apply(cut, Fallout(cut.steps(), causes, [node.serial for node in nodes]), ordered)
    tape.forget_finished_effects()
    return list(renewed.values())


def _apply(cut: Cut, fallout: Fallout, causes: list[Failure]) -> None:
    nodes, skipped = cut.nodes, []
    for slot, node in enumerate(nodes):
        if node.value is not None:
            continue
        if spoilers := fallout.spoilers[slot]:
            behind = tuple(failure for index, failure in enumerate(causes) if spoilers >> index & 1)
            if node.writes_state:
                skipped.append(node.serial)
            # Inputs come first, so a spoiled earlier version has already given way to its own.
            earlier = nodes[min(versions)] if (versions := fallout.rollbacks(slot).values()) else node.replaces
            if earlier is None or is_lost(earlier):
                node.resolve(node.op.data, GONE, origin_with(Fate(behind, has_value=False)))
            else:
                _keep_earlier(node, earlier, Fate(behind, has_value=True))
        elif node.op.name == COLLECTIVE and fallout.upstream[slot]:
            _without_data(node)
        elif node.replaces is not None and is_lost(node.replaces):
            node.replaces = None
    if skipped:
        failures.skipped.append(range(min(skipped), max(skipped) + 1))


def _keep_earlier(write: Node, earlier: Node, fate: Fate) -> None:
    if earlier.value is None:
        spec = write.op.spec
        write.op, write.inputs, write.origin = intern(CONVERT, (spec,), (spec,)), (earlier,), origin_with(fate)
    else:
        # No copy, since the failure may be a lack of memory.
        program.sharing_buffers.update((write, earlier))
        write.resolve(earlier.op, earlier.value, origin_with(fate))


def _without_data(collective: Node) -> None:
    """Leaves a collective only its token. It then tells the other ranks, who wait for it, that this one has failed."""
    token, *others = collective.op.args
    others = list(map_entries(lambda arg: Like(arg) if isinstance(arg, Spec) else arg, others))
    collective.op, collective.inputs = intern(COLLECTIVE, (token, *others), collective.op.outs), collective.inputs[:1]


def largest_node(cut: Cut, needed_bytes: int | None) -> Node:
    """The node to blame for a program that does not fit: a temporary value, unless the outputs are most of it."""

    def size(slot: int) -> int:
        return sum(spec.nbytes for spec in flatten(cut.nodes[slot].op.outs))

    pending = [slot for slot, node in enumerate(cut.nodes) if node.value is None]
    earlier_versions = {node.replaces for node in cut.nodes}
    temporary = [slot for slot in pending if not cut.held[slot] and cut.nodes[slot] not in earlier_versions]
    new_outputs = [slot for slot in cut.outputs if cut.nodes[slot].replaces is None]
    candidates = new_outputs if needed_bytes and 2 * sum(map(size, new_outputs)) > needed_bytes else temporary
    return cut.nodes[max(candidates or pending, key=size)]
