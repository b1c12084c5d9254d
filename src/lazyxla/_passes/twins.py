"""Finds the sizes that the same code handles in several parts of a graph, such as the boxes of each image of a batch.

Small sizes are often equal, or unchanged, by chance, and each such chance costs a compile when it ends. So once two
twins have differed, each of their kind gets a variable of its own.
"""

from collections import defaultdict
from collections.abc import Hashable

from lazyxla._passes.skeleton import Skeleton, takes_a_list
from lazyxla._passes.strands import strands
from lazyxla._passes.variables import FIXED, Variables

#: A larger size that has never changed is unlikely to have stayed by chance.
_MOST_BY_CHANCE = 64


def set_apart(variables: Variables, skeleton: Skeleton) -> Variables:
    """The variables, with one for each twin of a kind whose sizes have differed."""
    labels, is_size = variables.labels.tolist(), skeleton.is_size()
    # Integers with one history have always been equal.
    histories = [
        label if label != FIXED else (FIXED, value) if 1 < value <= _MOST_BY_CHANCE else None
        for label, value in zip(labels, skeleton.integers.tolist())
    ]
    roles, kinds = _roles(skeleton), defaultdict[Hashable, list[list[int]]](list)
    for places in strands(skeleton, histories):
        if is_size[places].any() and (kind := frozenset(filter(None, map(roles.__getitem__, places)))):
            kinds[kind].append(places)

    def have_differed(twins: list[list[int]]) -> bool:
        firsts = [places[0] for places in twins]
        return len({histories[at] for at in firsts}) > 1 and any(labels[at] != FIXED for at in firsts)

    return variables.with_more([places for twins in filter(have_differed, kinds.values()) for places in twins])


def _roles(skeleton: Skeleton) -> list[tuple[str, int] | None]:
    """For each integer of a call, the call's form and the integer's place in it. Twins have other places in a list."""
    counts = {op: op.is_call and not takes_a_list(op) for op in set(skeleton.graph.ops)}
    return [
        (form, index) if counts[op] else None
        for op, form, span in zip(skeleton.graph.ops, skeleton.forms, skeleton.spans())
        for index in range(span.stop - span.start)
    ]
