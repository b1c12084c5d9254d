"""Which ranks take part in a collective."""

from collections.abc import Sequence

from lazyxla._backend import topology
from lazyxla._lowering.rank_groups import Group as Group

#: None for all ranks, a partition of all ranks, or a group that is already worked out.
Groups = Sequence[Sequence[int]] | Group | None


def resolve(groups: Groups) -> Group:
    """This rank's group, in a call that every rank makes."""
    if isinstance(groups, Group):
        return groups
    place = topology.current()
    everyone = tuple(range(place.world_size))
    if not groups:
        return Group(place.rank, place.world_size, everyone, everyone)
    if sorted(rank for group in groups for rank in group) != list(everyone):
        raise ValueError(f"groups must name each of the {place.world_size} ranks exactly once, but got {groups}")
    own = next(group for group in groups if place.rank in group)
    return Group(place.rank, place.world_size, tuple(map(int, own)), everyone)


def among(members: Sequence[int]) -> Group:
    """This rank's group, in a call that only its members make."""
    place = topology.current()
    distinct_ranks = set(members) & set(range(place.world_size))
    if len(distinct_ranks) < len(members) or place.rank not in members:
        raise ValueError(
            f"{list(members)} must be distinct ranks below {place.world_size}, with this one, {place.rank}"
        )
    return Group(place.rank, place.world_size, tuple(members), tuple(sorted(members)))


def describe(groups: Groups) -> str:
    """The end of a collective's description, which the ranks compare."""
    return "" if not groups or isinstance(groups, Group) else f" in groups {[list(group) for group in groups]}"
