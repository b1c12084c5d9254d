"""Gathers, whose padding reads element 0, and scatters, whose padding is sent past the end and so dropped."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import is_mask
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import flattened, split
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, Padded, real


def _size_along(x: Padded, dim: int) -> Dim:
    return x.shape[dim] if x.ndim else 1


def _subscripts(call: PaddedCall) -> list[tuple[Padded, Dim]]:
    return [(index, size) for index, size in zip(call["indices"], call["self"].shape) if index is not None]


@padding_rule("index", "_unsafe_index")
def index(call: PaddedCall) -> Array:
    return call.indexing(*_subscripts(call)).run()


@padding_rule("index_put", "_index_put_impl", "_index_put_impl_", "_unsafe_index_put")
def index_put(call: PaddedCall) -> Array:
    uses = _subscripts(call)
    return (call if is_mask(uses[0][0].array) else call.indexing(*uses, writes=True)).run()


@padding_rule("index_select", "index_add", "index_copy", "index_fill", "index_reduce")
def along_one_dimension(call: PaddedCall) -> Array:
    use = call["index"], _size_along(call["self"], call["dim"])
    return call.indexing(use, writes=call.name != "index_select").run()


def _covering(x: Padded, index: Padded, but: int | None = None) -> Padded:
    """`x` is at least as long as `index`, but its bounds may be shorter."""
    if not (x.ndim and index.ndim):
        return x
    lengths = list(map(max, x.array.shape, index.array.shape))
    if but is not None:
        lengths[but] = x.array.shape[but]
    return x.fitted(lengths)


@padding_rule("gather")
def gather(call: PaddedCall) -> Array:
    x, dim, index = call["self"], call["dim"], call["index"]
    return call.indexing((index, _size_along(x, dim))).run(self=_covering(x, index, but=dim))


@padding_rule("scatter", "scatter_add", "scatter_reduce")
def scatter(call: PaddedCall) -> Array:
    index = call["index"]
    call = call.with_each(lambda source: _covering(source, index), "src")
    return call.indexing((index, _size_along(call["self"], call["dim"])), writes=True).run()


@padding_rule("take")
def take(call: PaddedCall) -> Array:
    row = flattened(call["self"])
    return call.indexing((call["index"], row.shape[0])).run(self=row)


@padding_rule("put")
def put(call: PaddedCall) -> Array:
    row, index, source = (flattened(call[name]) for name in ("self", "index", "source"))
    call = call.with_args(self=row, index=index, source=source.fitted(index.array.shape))
    return split(call.indexing((index, row.shape[0]), writes=True).run(), call.out.shape)


@padding_rule("nonzero_static", varying=("size",))
def nonzero_static(call: PaddedCall) -> Array:
    return call.run(self=call["self"].masked(0))


@padding_rule("masked_scatter")
def masked_scatter(call: PaddedCall) -> Array:
    mask = Padded(jnp.broadcast_to(call["mask"].array, call.out.array.shape), call.out.shape).masked(False)
    source = flattened(call["source"])
    return call.with_args(mask=mask, source=source).run_knowing(real_count=real(source.shape[0]))


@padding_rule("masked_scatter_backward", varying=("sizes",))
def masked_scatter_backward(call: PaddedCall) -> Array:
    grad = call["grad_output"]
    mask = Padded(jnp.broadcast_to(call["mask"].array, grad.array.shape), grad.shape).masked(False)
    return split(call.run(mask=mask).reshape(-1), call.out.shape)
