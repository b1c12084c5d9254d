"""Gathers, whose padding reads element 0, and scatters, whose padding is sent to a spare slot."""

from collections.abc import Sequence

import torch

from lazyxla._frontend import storage
from lazyxla._frontend.layout import contiguous
from lazyxla._frontend.sizes import expr, in_graph
from lazyxla._frontend.sizes.expr import Dim, Dims, bound
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import buffer_rule
from lazyxla._frontend.sizes.shape_checks import (
    aligned_with,
    broadcast,
    require_fixed,
    unify_shapes,
    with_size,
    wrap_dim,
)
from lazyxla._frontend.sizes.sym_node import from_torch

#: These take negative indices.
_WRAPS = ("index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put", "index_fill")
#: For a bad index, these raise no `IndexError`.
_RUNTIME_ERRORS = ("gather", "scatter", "scatter_add", "scatter_reduce")


def _checked(call: PaddedCall, index: Padded, limit: Dim, fill: int = 0) -> Padded:
    """The indices, checked against the real size of their dimension, with `fill` in their padding."""
    if type(index) is not Padded or index.dtype not in (torch.int64, torch.int32) or bound(limit) == 0:
        raise NoRule
    error = RuntimeError if call.name in _RUNTIME_ERRORS else IndexError
    args = (index.node, in_graph.dynamic_only(index.shape), limit, call.name in _WRAPS, fill, error, call.name)
    return index._replace(node=in_graph.record("xla::bound_index", args, index.layout.leaf_op))


def _with_spare_slot(x: Padded, dim: int) -> Padded:
    """`x` with one more slot along `dim`, beyond its bound."""
    return x.resized(with_size(x.shape, dim, bound(x.shape[dim]) + 1))


def _expanded(x: Padded, shape: Dims) -> Padded:
    layout = contiguous(list(map(bound, shape)), x.dtype)
    x = aligned_with(x, shape)
    return x if x.shape == shape else Padded(storage.convert(x.node, layout), layout, shape)


def _selection(x: Padded, indices: Sequence[Padded | None]) -> tuple[list[int], Dims, Dims]:
    """The indexed dimensions, the indices' common shape, and the shape of what they select."""
    used = [dim for dim, index in enumerate(indices) if index is not None]
    if not used or len(indices) > x.rank:
        raise NoRule
    common = broadcast(*(index.shape for index in indices if index is not None))
    rest = [size for dim, size in enumerate(x.shape) if dim not in used]
    at = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    return used, common, (*rest[:at], *common, *rest[at:])


def _checked_indices(call: PaddedCall, common: Dims, fills: dict[int, int]) -> list[Padded | None]:
    return [
        None if each is None else _checked(call, _expanded(each, common), call["self"].shape[dim], fills.get(dim, 0))
        for dim, each in enumerate(call["indices"])
    ]


@buffer_rule("index", "_unsafe_index")
def index(call: PaddedCall) -> Result:
    _, common, shape = _selection(call["self"], call["indices"])
    return call.run_as(shape, indices=_checked_indices(call, common, {}))


@buffer_rule("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(call: PaddedCall) -> Result:
    x, indices, values = call["self"], call["indices"], call["values"]
    for dim, mask in enumerate(indices):
        if mask is not None and mask.dtype == torch.bool:
            # It is the only index, and every position that it selects gets the same values.
            indices = [*indices[:dim], mask.resized(x.shape[dim : dim + mask.rank])]
            shape = (*x.shape[:dim], 1, *x.shape[dim + mask.rank :])
            return call.run_as(x.shape, indices=indices, values=_aligned_values(values, shape))
    used, common, shape = _selection(x, indices)
    indices = _checked_indices(call, common, fills={used[0]: bound(x.shape[used[0]])})
    target = _with_spare_slot(x, used[0])
    return call.run_as(x.shape, self=target, indices=indices, values=_aligned_values(values, shape))


def _aligned_values(values: Padded | torch.Tensor, shape: Dims) -> Padded | torch.Tensor:
    return aligned_with(values, shape) if type(values) is Padded else values


@buffer_rule("index_select")
def index_select(call: PaddedCall) -> Result:
    x, index = call["self"], call["index"]
    if x.rank == 0:
        raise NoRule
    dim = wrap_dim(call["dim"], x.rank)
    shape = with_size(x.shape, dim, index.shape[0] if index.rank else 1)
    return call.run_as(shape, index=_checked(call, index, x.shape[dim]))


@buffer_rule("index_add", "index_copy", "index_fill", "index_reduce")
def index_update(call: PaddedCall) -> Result:
    x, index = call["self"], call["index"]
    if x.rank == 0 or type(index) is not Padded or index.rank != 1:
        raise NoRule
    dim = wrap_dim(call["dim"], x.rank)
    changes = {"self": _with_spare_slot(x, dim), "index": _checked(call, index, x.shape[dim], bound(x.shape[dim]))}
    if "source" in call:
        shape = with_size(x.shape, dim, index.shape[0])
        unify_shapes(shape, call["source"].shape)
        changes["source"] = call["source"].resized(shape)
    return call.run_as(x.shape, **changes)


def _within(index: Padded, x: Padded, but: int | None = None) -> Padded:
    """`x`, which must reach as far as `index` does, with a buffer that does too."""
    if index.rank != x.rank or x.rank == 0:
        raise NoRule
    pairs = [(dim, needed, size) for dim, (needed, size) in enumerate(zip(index.shape, x.shape))]
    for dim, needed, size in pairs:
        if dim != but:
            message = f"Size does not match at dimension {dim}: expected the index to be no larger than {{value}}"
            in_graph.require(expr.compare("le", needed, size), RuntimeError, message, size)
    return x.resized([bound(size) if dim == but else max(bound(needed), bound(size)) for dim, needed, size in pairs])


@buffer_rule("gather")
def gather(call: PaddedCall) -> Result:
    x, index = call["self"], call["index"]
    dim = wrap_dim(call["dim"], x.rank)
    return call.run_as(index.shape, self=_within(index, x, dim), index=_checked(call, index, x.shape[dim]))


@buffer_rule("scatter", "scatter_add", "scatter_reduce")
def scatter(call: PaddedCall) -> Result:
    x, index = call["self"], call["index"]
    dim = wrap_dim(call["dim"], x.rank)
    changes = {"self": _with_spare_slot(_within(index, x, dim), dim)}
    changes["index"] = _checked(call, index, x.shape[dim], bound(x.shape[dim]))
    if "src" in call:
        changes["src"] = _within(index, call["src"])
    return call.run_as(x.shape, **changes)


@buffer_rule("embedding")
def embedding(call: PaddedCall) -> Result:
    weight, indices = call["weight"], call["indices"]
    if weight.rank != 2:
        raise NoRule
    return call.run_as((*indices.shape, weight.shape[1]), indices=_checked(call, indices, weight.shape[0]))


@buffer_rule("embedding_dense_backward")
def embedding_backward(call: PaddedCall) -> Result:
    grad, indices = call["grad_output"], call["indices"]
    rows = from_torch(call["num_weights"])
    unify_shapes(indices.shape, grad.shape[:-1])
    grad = grad.resized([*indices.shape, grad.shape[-1]])
    spare = bound(rows)
    return call.run_as((rows, grad.shape[-1]), grad_output=grad, indices=indices.masked(spare), num_weights=spare + 1)


@buffer_rule("searchsorted", "bucketize")
def search(call: PaddedCall) -> Result:
    edges = call["boundaries" if call.name == "bucketize" else "sorted_sequence"]
    require_fixed(edges.shape)
    if edges.rank != 1 or type(call["self"]) is not Padded:
        raise NoRule
    return call.run_as(call["self"].shape)
