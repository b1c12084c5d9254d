"""Plans the quickest replay, which keeps the weights' nodes and the gradients' tensors, and swaps only their arrays."""

from collections import Counter
from typing import NamedTuple

from lazyxla._engine.replay import Routing
from lazyxla._frontend.layout import layout_of
from lazyxla._frontend.slot import slot_of
from lazyxla._ir.op import NUMBER
from lazyxla._staging.capture.recording import Contents, Effects, History, NewTensor, Recording, Segment
from lazyxla._staging.capture.tensors import Tensors

#: A slot and the replay's values refer to a node that is replaced. The replay's leaves may do so too.
_OWN_REFERENCES = 2


class _NewGrad(NamedTuple):
    """A gradient that the step drops unread, and the like one that it makes. Each is an index among the tensors."""

    old: int
    new: int
    slot_of_old: int
    contents: Contents


class InPlace(NamedTuple):
    routing: Routing
    #: The slots that keep their nodes, in the routing's order.
    slots: list[int]
    #: The gradients that stand for new ones, by their index among the tensors. Nothing else may refer to them.
    grads: list[int]
    #: The values of the other outputs, and what is left to do.
    other_values: list[int]
    effects: Effects


def plan(recording: Recording, tensors: Tensors) -> InPlace | None:
    """For a recording of one segment, given the tensors of any call with its key."""
    if len(recording.segments) > 1:
        return None
    (segment,) = recording.segments
    graph, effects = segment.graph, segment.effects
    position_of = dict(enumerate(graph.outputs, segment.first_output))
    new_storages = [new.storage for new in effects.new_tensors if new and isinstance(new.storage, Contents)]
    uses = Counter(contents.value for contents in (*(contents for _, contents in effects.writes), *new_storages))

    def can_keep_its_node(index: int, contents: Contents) -> bool:
        slot = tensors.slots[index]
        is_alike = slot.node is not None and (slot.layout, slot.mark) == (contents.layout, contents.mark)
        return is_alike and contents.value in position_of and uses[contents.value] == 1 and not uses[index]

    kept = {index: contents for index, contents in effects.writes if can_keep_its_node(index, contents)}
    grads = _new_grads_by_owner(recording, segment, tensors)
    reused = {owner: grad for owner, grad in grads.items() if can_keep_its_node(grad.slot_of_old, grad.contents)}
    kept |= {grad.slot_of_old: grad.contents for grad in reused.values()}

    skipped = {grad.new - len(tensors.all) for grad in reused.values()}
    leaves = set(segment.leaves)
    references = [_OWN_REFERENCES + (index in leaves) for index in kept]
    held = [value not in kept and graph.ops[at].name != NUMBER for at, value in enumerate(segment.leaves)]
    in_place = {contents.value: position_of[contents.value] for contents in kept.values() if contents.value is not None}
    return InPlace(
        Routing(graph, list(in_place.values()), references, held),
        list(kept),
        [grad.old for grad in reused.values()],
        [value for value in position_of if value not in in_place],
        effects._replace(
            writes=tuple([write for write in effects.writes if write[0] not in kept]),
            grads=tuple([grad for grad in effects.grads if grad[0] not in reused]),
            new_tensors=tuple([None if at in skipped else new for at, new in enumerate(effects.new_tensors)]),
        ),
    )


def _new_grads_by_owner(recording: Recording, segment: Segment, tensors: Tensors) -> dict[int, _NewGrad]:
    effects, first_new = segment.effects, len(tensors.all)
    shared = [new.storage for new in effects.new_tensors if new and isinstance(new.storage, int)]
    uses = Counter([*(at for _, at in (*effects.grads, *effects.cells)), *shared, *recording.result_tensors])
    touched = {*segment.leaves, *(index for index, _ in effects.writes)}
    index_of = {id(each): index for items in (tensors.all, tensors.slots) for index, each in enumerate(items)}
    found = {}
    for owner, new in effects.grads:
        old = tensors.owners[owner].grad
        if old is None or new is None or new < first_new or uses[new] > 1 or uses[index_of[id(old)]]:
            continue
        made, slot = effects.new_tensors[new - first_new], index_of[id(slot_of(old))]
        assert made is not None
        is_alike = made == NewTensor(layout_of(old), 0, made.storage, History.NONE) and not old.requires_grad
        if (
            is_alike
            and isinstance(made.storage, Contents)
            and made.storage.layout is made.layout
            and slot not in touched
        ):
            found[owner] = _NewGrad(index_of[id(old)], new, slot, made.storage)
    return found
