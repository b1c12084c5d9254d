"""Reductions, which fill the padding with their identity, and ops that normalise or sort along a dimension."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lazyxla._lowering.algorithms.ordering import argsort, bisect, first_true
from lazyxla._lowering.algorithms.subscripts import read_along
from lazyxla._lowering.axes import reduced_axes
from lazyxla._lowering.dtypes import cast, is_complex, is_float, is_inexact
from lazyxla._lowering.elementwise import promoted
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import among_real, flattened
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import (
    Padded,
    bound,
    count,
    highest,
    last_in_order,
    lowest,
    real,
    require_fixed,
    with_length,
)
from lazyxla._lowering.registry import Unsupported


def _axes(call: PaddedCall) -> tuple[int, ...]:
    # Unlike the other reductions, `any` and `all` reduce nothing over an empty list.
    if call.name in ("any", "all") and call.get("dim") == []:
        return ()
    return reduced_axes(call.args[0].array, call.get("dim"))


def _filling_with(fill: Callable[[np.dtype], ArrayLike]) -> Callable[[PaddedCall], Any]:
    def rule(call: PaddedCall) -> Any:
        x, axes = call["self"], _axes(call)
        return call.run(self=x.masked(fill(x.dtype), axes) if x.dynamic_axes(axes) else x)

    return rule


padding_rule("sum", "nansum", "any", "count_nonzero", "_is_any_true", "hash_tensor")(_filling_with(lambda dtype: 0))
padding_rule("prod", "all", "_is_all_true")(_filling_with(lambda dtype: 1))
# Among equals the first wins, and the padding comes last.
padding_rule("amax", "max", "max.dim")(_filling_with(lowest))
padding_rule("amin", "min", "min.dim")(_filling_with(highest))


@padding_rule("argmax", "argmin")
def position_of_extreme(call: PaddedCall) -> Array:
    x, position = call["self"], _filling_with(lowest if call.name == "argmax" else highest)(call)
    return among_real(position, x.shape, x.array.shape) if call["dim"] is None else position


@padding_rule("aminmax", "_aminmax")
def both_extremes(call: PaddedCall) -> Any:
    return call.run(self=call["self"].repeating_first(_axes(call)))


@padding_rule("trace")
def trace(call: PaddedCall) -> Array:
    return call.run(self=call["self"].masked(0))


@padding_rule("logsumexp")
def logsumexp(call: PaddedCall) -> Array:
    x = call["self"]
    x = x if is_inexact(x.dtype) else Padded(cast(x.array, call.out.dtype), x.shape)
    return call.run(self=x.masked(-math.inf, _axes(call)))


@padding_rule("mean", "var", "std", "var_mean", "std_mean")
def moments(call: PaddedCall) -> Any:
    return call.with_context(counted=call["self"].counted(_axes(call))).run()


def _neutral_in_norm(order: float | None) -> float:
    return math.inf if order is not None and order < 0 else 0


@padding_rule("linalg_vector_norm", "linalg__powsum", "norm")
def norm(call: PaddedCall) -> Array:
    order = call["ord" if "ord" in call else "p"]
    return call.run(self=call["self"].masked(_neutral_in_norm(order), _axes(call)))


@padding_rule("renorm")
def renorm(call: PaddedCall) -> Array:
    return call.run(self=call["self"].masked(0))


@padding_rule("_foreach_norm", "_foreach_powsum")
def norms_of_list(call: PaddedCall) -> Any:
    return call.with_each(lambda x: x.masked(_neutral_in_norm(call["ord"]))).run()


@padding_rule("_foreach_max")
def maxima_of_list(call: PaddedCall) -> Any:
    return call.with_each(lambda x: x.masked(lowest(x.dtype))).run()


@padding_rule("_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: PaddedCall) -> Array:
    x = call["self"]
    x = x if is_float(x.dtype) else Padded(cast(x.array, call.out.dtype), x.shape)
    return call.run(self=x.masked(-math.inf, [call["dim"]]))


@padding_rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(call: PaddedCall) -> Array:
    return call.with_each(lambda x: x.masked(0, [call["dim"]])).run()


@padding_rule("sort", "kthvalue")
def sort(call: PaddedCall) -> Any:
    x = call["self"]
    return call.run(self=x.masked(last_in_order(x.dtype, bool(call.get("descending"))), [call["dim"]]))


@padding_rule("topk", varying=("k",))
def topk(call: PaddedCall) -> Any:
    x, dim = call["self"], call["dim"]
    if bound(call["k"]) > x.array.shape[dim]:
        if not x.dynamic_axes([dim]):
            values, positions = call.with_shapes(x.array.shape).run(k=x.shape[dim])
            return with_length(values, dim, bound(call["k"])), with_length(positions, dim, bound(call["k"]))
        x = Padded(with_length(x.array, dim, bound(call["k"])), x.shape)
    return call.run(self=x.masked(last_in_order(x.dtype, call["largest"]), [dim]))


@padding_rule("median", "nanmedian")
def median(call: PaddedCall) -> Any:
    x, axis = (call["self"], call["dim"]) if "dim" in call else (flattened(call["self"]), 0)
    if not x.dynamic_axes([axis]):
        return call.run()
    axis %= x.ndim
    is_nan = jnp.isnan(x.array) & x.is_real([axis])
    ranked = real(x.shape[axis]) - (is_nan.sum(axis, keepdims=True) if call.name == "nanmedian" else 0)
    order = argsort(call.ctx, x.masked(last_in_order(x.dtype), [axis]).array, axis)
    middle = jnp.broadcast_to(jnp.maximum(ranked - 1, 0) // 2, with_length(order, axis, 1).shape)
    position = read_along(order, middle, axis)
    if call.name == "median":
        position = jnp.where(is_nan.any(axis, keepdims=True), first_true(is_nan, axis), position)
    results = tuple(each.reshape(call.out.array.shape) for each in (read_along(x.array, position, axis), position))
    return results if "dim" in call else results[0]


@padding_rule("mode")
def mode(call: PaddedCall) -> Any:
    require_fixed(call["self"].shape[call["dim"]])
    return call.run()


@padding_rule("searchsorted", "bucketize")
def search(call: PaddedCall) -> Array:
    sequence = call["boundaries" if call.name == "bucketize" else "sorted_sequence"]
    if call.get("sorter") is not None:
        require_fixed(*sequence.shape)
    if not sequence.dynamic_axes([-1]):
        return call.run()
    edges, values = promoted(call.ctx, sequence.array, call["self"].array)
    return bisect(edges, values, call["right"] or call.get("side") == "right", real(sequence.shape[-1]))


@padding_rule("isin")
def isin(call: PaddedCall) -> Array:
    candidates = call.args[1]
    found = call.run(test_elements=candidates.repeating_first())
    return jnp.where(count(candidates.shape) == 0, call["invert"], found)


@padding_rule("histc")
def histc(call: PaddedCall) -> Array:
    """Counts copies of the first element in place of the padding, which leave the range alone, and takes them off."""
    x = call["self"]
    if is_complex(x.dtype) or not x.array.size:
        raise Unsupported("there is no first element")
    row = flattened(x).repeating_first().array
    low, high = (
        jnp.where(call["min"].array == call["max"].array, found, call[name].array)
        for name, found in (("min", row.min()), ("max", row.max()))
    )
    return call.run(self=row) - (row.size - count(x.shape)) * call.run(self=row[:1], min=low, max=high)
