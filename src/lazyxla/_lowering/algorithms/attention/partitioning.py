"""Lets SPMD divide a library's kernel by batch and by head. XLA cannot see into one, and would gather its operands."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lazyxla._lowering.algorithms.attention.problem import BATCH, HEADS, ROWS, Operands

Results = TypeVar("Results")
Shaped = Array | jax.ShapeDtypeStruct


def on_each_device(function: Callable[..., Results], operands: Operands, *others: object) -> Results:
    """`function(operands, *others)`, whose arrays and results all have the first two axes of `Operands`."""
    arrays, structure = jax.tree.flatten((operands, *others))
    results, results_structure = jax.tree.flatten(jax.eval_shape(function, operands, *others))
    whole = operands.key.shape[:ROWS]

    def on_arrays(*arrays: Array) -> tuple[Array, ...]:
        return tuple(jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays))))

    def partition(mesh: Mesh, given: Sequence[Any], _: object) -> tuple[object, ...]:
        """Follows the query, unless that would divide an axis unevenly."""
        spec = [*given[0].sharding.spec, None, None]
        axes = [(entry,) if isinstance(entry, str) else entry or () for entry in spec[:ROWS]]
        kept = [
            names if size % math.prod(mesh.shape[x] for x in names) == 0 else () for names, size in zip(axes, whole)
        ]

        def sharding(x: Shaped) -> NamedSharding:
            return NamedSharding(
                mesh, PartitionSpec(*(names if size > 1 else () for names, size in zip(kept, x.shape)))
            )

        return mesh, on_arrays, tuple(map(sharding, results)), tuple(map(sharding, given))

    rule, undivided = _sharding_rule(arrays, results, whole)
    group = operands.query.shape[HEADS] // whole[HEADS]
    divided: Any = custom_partitioning(on_arrays)
    divided.def_partition(
        partition,
        sharding_rule=rule,
        need_replication_factors=undivided,
        **({"group": group} if "group" in rule else {}),
    )
    outcome: Results = jax.tree.unflatten(results_structure, divided(*arrays))
    return outcome


def _sharding_rule(
    arrays: Sequence[Shaped], results: Sequence[Shaped], whole: Sequence[int]
) -> tuple[str, tuple[str, ...]]:
    """The rule in Shardy's notation, and the factors in it that must stay whole."""
    numbers, undivided = itertools.count(), dict[str, None]()

    def factor(axis: int, size: int) -> str:
        if axis < ROWS and size == whole[axis] > 1:
            return "batch" if axis == BATCH else "heads"
        if axis == HEADS and size > whole[HEADS] > 1:
            undivided["group"] = None
            return "(heads group)"
        undivided[name := f"other{next(numbers)}"] = None
        return name

    sides = [
        ", ".join(" ".join(itertools.starmap(factor, enumerate(x.shape))) for x in side) for side in (arrays, results)
    ]
    return " -> ".join(sides), tuple(undivided)
