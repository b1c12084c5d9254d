"""The engine's ops that only tell XLA how to arrange the work."""

from jax import Array, lax

from lazyxla._ir.op import SHARD
from lazyxla._lowering.context import Context
from lazyxla._lowering.placement import Placement
from lazyxla._lowering.registry import lowering


@lowering(SHARD)
def shard(ctx: Context, x: Array, placement: Placement) -> Array:
    return placement.constrain(x)


@lowering("xla::optimization_barrier")
def optimization_barrier(ctx: Context, values: list[Array]) -> tuple[Array, ...]:
    return lax.optimization_barrier(tuple(values))
