"""Collectives between CPU processes, for the releases of XLA whose own cannot join different programs.

From jaxlib 0.12.1, XLA:CPU tags each message with a fingerprint of the running program, and ranks whose programs differ
wait for ever for each other's tags. 0.12.2 lets constants differ, but not ops. On those releases the collectives over
the ranks' axis are lowered to a callback that swaps rows over sockets. They keep their place inside the program.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from lazyxla import _jax_private, _requirements
from lazyxla._backend import topology
from lazyxla._backend.links import Links
from lazyxla._lowering.handshake import AXIS

_FIRST_JAXLIB_WITH_TAGS = (0, 12, 1)

Partition = Sequence[Sequence[int]] | None


def is_needed(platform: str) -> bool:
    return platform == "cpu" and _requirements.jaxlib_release() >= _FIRST_JAXLIB_WITH_TAGS


def start() -> None:
    """Every rank makes this call, before it compiles a collective."""
    collectives = _Collectives(Links(topology.current()))
    _jax_private.replace_cpu_collectives(
        AXIS,
        psum=collectives.psum,
        all_gather=collectives.all_gather,
        reduce_scatter=collectives.reduce_scatter,
        all_to_all=collectives.all_to_all,
        ppermute=collectives.ppermute,
    )


class _Collectives:
    """JAX's primitives in terms of one swap. The keyword arguments have the names that JAX gives them."""

    def __init__(self, links: Links) -> None:
        self._links = links

    def psum(self, x: Array, *, axis_index_groups: Partition) -> Array:
        """Each member sums one part, so that all get the same bits and none receives more than twice `x`."""
        members = self._members(axis_index_groups)
        parts = jnp.pad(x.reshape(-1), (0, -x.size % len(members))).reshape(len(members), -1)
        own_sum = self._swap(members, parts).sum(0, dtype=x.dtype)
        return self._gather(members, own_sum).reshape(-1)[: x.size].reshape(x.shape)

    def all_gather(
        self, x: Array, *, all_gather_dimension: int, axis_index_groups: Partition, axis_size: int, tiled: bool
    ) -> Array:
        join = jnp.concatenate if tiled else jnp.stack
        return join(list(self._gather(self._members(axis_index_groups), x)), all_gather_dimension)

    def reduce_scatter(
        self, x: Array, *, scatter_dimension: int, axis_index_groups: Partition, axis_size: int, tiled: bool
    ) -> Array:
        parts = jnp.stack(jnp.split(x, axis_size, scatter_dimension))
        own_sum = self._swap(self._members(axis_index_groups), parts).sum(0, dtype=x.dtype)
        return own_sum if tiled else own_sum.squeeze(scatter_dimension)

    def all_to_all(
        self, x: Array, *, split_axis: int, concat_axis: int, axis_index_groups: Partition, tiled: bool
    ) -> Array:
        """`tiled` cannot matter, because JAX adds and removes the axis around the primitive."""
        members = self._members(axis_index_groups)
        parts = jnp.stack(jnp.split(x, len(members), split_axis))
        return jnp.concatenate(list(self._swap(members, parts)), concat_axis)

    def ppermute(self, x: Array, *, perm: Sequence[tuple[int, int]]) -> Array:
        rows = self._gather(self._members(None), x)
        sources = [source for source, target in perm if target == self._links.rank]
        return rows[sources[0]] if sources else jnp.zeros_like(x)

    def _members(self, partition: Partition) -> Sequence[int]:
        groups = partition or [range(self._links.world_size)]
        return next(group for group in groups if self._links.rank in group)

    def _gather(self, members: Sequence[int], x: Array) -> Array:
        return self._swap(members, jnp.broadcast_to(x, (len(members), *x.shape)))

    def _swap(self, members: Sequence[int], rows: Array) -> Array:
        """Row i goes to member i, and row i of the result comes from that member."""
        if len(members) == 1 or rows.size == 0:
            return rows
        swap = functools.partial(self._swap_buffers, members)
        # As a side effect, or XLA would drop the call on a rank that only sends.
        swapped: Array = buffer_callback(swap, jax.ShapeDtypeStruct(rows.shape, rows.dtype), has_side_effect=True)(rows)
        return swapped

    def _swap_buffers(self, members: Sequence[int], _: ExecutionContext, result: Buffer, rows: Buffer) -> None:
        self._links.swap(members, _bytes_of_each_row(rows), _bytes_of_each_row(result))


def _bytes_of_each_row(buffer: Buffer) -> list[memoryview]:
    array = np.asarray(buffer)
    return [row.data for row in array.reshape(len(array), -1).view(np.uint8)]
