"""Writing into a slice, row or diagonal of a copy. Positions count from the real end of a dimension."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import pasted, taken
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, Padded, bound, line, real


def _target(call: PaddedCall) -> tuple[Array, Padded]:
    """What a view's scatter or its gradient writes into, and what it writes."""
    if call.name.endswith("_backward"):
        return jnp.zeros_like(call.out.array), call["grad_output"]
    return call["self"].array, call["src"]


def _from_the_start(given: Padded | None, size: Dim) -> Array:
    place = cast(0 if given is None else given.array, jnp.int64)
    return jnp.clip(jnp.where(place < 0, place + real(size), place), 0, real(size))


@padding_rule("slice_scatter", "slice_backward", varying=("input_sizes", "step"))
def slice_scatter(call: PaddedCall) -> Array:
    (whole, part), axis = _target(call), call["dim"] % call.out.ndim
    if not part.array.size:
        return whole
    start, new = _from_the_start(call["start"], call.out.shape[axis]), cast(part.array, whole.dtype)
    if call["step"] == 1:
        along = tuple(size if at == axis else bound(size) for at, size in enumerate(part.shape))
        return pasted(whole, Padded(new, along), [start if at == axis else 0 for at in range(whole.ndim)])
    index, rest = divmod(line(whole.shape[axis], axis, whole.ndim) - start, real(call["step"]))
    is_written = (rest == 0) & (index >= 0) & (index < real(part.shape[axis]))
    return jnp.where(is_written, taken(new, axis, index.reshape(-1)), whole)


@padding_rule("select_scatter", "select_backward", varying=("input_sizes",))
def select_scatter(call: PaddedCall) -> Array:
    return call.run(index=_from_the_start(call["index"], call.out.shape[call["dim"]]))


@padding_rule("diagonal_scatter", "diagonal_backward", "diag_embed", varying=("input_sizes", "offset"))
def diagonal_scatter(call: PaddedCall) -> Array:
    whole, part = (jnp.zeros_like(call.out.array), call["self"]) if call.name == "diag_embed" else _target(call)
    if not part.array.size:
        return whole
    offset, dims = real(call["offset"]), (call["dim1"], call["dim2"])
    whole = jnp.moveaxis(whole, dims, (-2, -1))
    rows, columns = whole.shape[-2:]
    by_row = taken(cast(part.array, whole.dtype), -1, line(rows) + jnp.minimum(offset, 0))
    on_diagonal = line(columns, 1, 2) - line(rows, 0, 2) == offset
    return jnp.moveaxis(jnp.where(on_diagonal, by_row[..., None], whole), (-2, -1), dims)
