"""Writing into a slice, row or diagonal of a copy. Positions count from the real end of a dimension."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import pasted, taken
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, Padded, bound, line, real, with_length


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


@padding_rule("diagonal_scatter", "diagonal_backward", "diag_embed", varying=("input_sizes",))
def diagonal_scatter(call: PaddedCall) -> Array:
    name = {"diagonal_scatter": "src", "diagonal_backward": "grad_output", "diag_embed": "self"}[call.name]
    rows, columns = (call.out.array.shape[call[dim]] for dim in ("dim1", "dim2"))
    length = min(rows + min(call["offset"], 0), columns - max(call["offset"], 0))
    return call.run(**{name: with_length(call[name].array, -1, max(length, 0))})
