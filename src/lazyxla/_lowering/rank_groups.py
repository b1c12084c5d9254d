"""The constant arguments of a collective: which ranks take part, and how their values are reduced."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering import handshake

#: How a reduction combines the values of two ranks.
REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "mul": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


@dataclass(frozen=True)
class Group:
    """One rank's view of the ranks that take part in a collective."""

    rank: int
    world_size: int
    #: The ranks that exchange data with `rank`, itself included, in the order of their parts.
    members: tuple[int, ...]
    #: The ranks that make the same call, perhaps in other groups.
    callers: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def position(self) -> int:
        return self.members.index(self.rank)

    @property
    def is_even(self) -> bool:
        """Whether all groups can have this size, as XLA's gathers and scatters need."""
        return self.world_size % self.size == 0

    @property
    def partition(self) -> list[list[int]] | None:
        return handshake.groups_with(self.members, self.world_size)
