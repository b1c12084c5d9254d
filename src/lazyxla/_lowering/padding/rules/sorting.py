"""Sorting and searching. The padding is given a value that a stable sort leaves behind the real elements."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.ordering import argsort, bisect, first_true
from lazyxla._lowering.algorithms.subscripts import checked_index, read_along
from lazyxla._lowering.elementwise import promoted
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import flattened
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import bound, count, is_dynamic, last_in_order, line, real, with_length


@padding_rule("sort", "kthvalue")
def sort(call: PaddedCall) -> Any:
    x = call["self"]
    return call.run(self=x.masked(last_in_order(x.dtype, bool(call.get("descending"))), [call["dim"]]))


@padding_rule("topk", varying=("k",))
def topk(call: PaddedCall) -> Any:
    x, dim = call["self"], call["dim"]
    if not is_dynamic(call["k"], x.shape[dim]):
        return call.run()
    # The bound of `k` may exceed that of the dimension, which may have no padding of its own.
    length = max(bound(call["k"]), bound(x.shape[dim]))
    is_real = line(length, dim, x.ndim) < real(x.shape[dim])
    last = last_in_order(x.dtype, call["largest"])
    return call.run(self=jnp.where(is_real, with_length(x.array, dim, length), last))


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
    x, dim = call["self"], call["dim"]
    return call.masked(last_in_order(x.dtype), along=[dim]).run_knowing(real_size=real(x.shape[dim]))


@padding_rule("searchsorted", "bucketize")
def search(call: PaddedCall) -> Array:
    sequence, sorter = call["boundaries" if call.name == "bucketize" else "sorted_sequence"], call.get("sorter")
    edges, values = promoted(call.ctx, sequence.array, call["self"].array)
    if sorter is not None and sorter.array.size:
        ctx = call.indexing((sorter, sequence.shape[-1])).ctx
        edges = read_along(edges, checked_index(ctx, sorter.array, edges.shape[-1], RuntimeError), -1)
    return bisect(edges, values, call["right"] or call.get("side") == "right", real(sequence.shape[-1]))


@padding_rule("isin")
def isin(call: PaddedCall) -> Array:
    candidates = call.args[1]
    found = call.run(test_elements=candidates.repeating_first())
    return jnp.where(count(candidates.shape) == 0, call["invert"], found)
