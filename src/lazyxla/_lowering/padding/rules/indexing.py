"""Gathers, whose padding reads element 0, and scatters, whose padding is sent past the end and so dropped."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import is_mask
from lazyxla._lowering.context import PaddedIndex
from lazyxla._lowering.ops import embedding, indexing, segments
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import flattened, unflattened
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, Padded, bound, count, real, require_fixed


def _indexed(call: PaddedCall, *uses: tuple[Padded, Dim], writes: bool = False) -> PaddedCall:
    """The call, told of each index that its lowering checks, with the size of the dimension that it goes into."""
    padded = [PaddedIndex(real(size), index.is_real(), bound(size) if writes else 0) for index, size in uses]
    return call.with_context(padded_indices=iter(padded))


def _size_along(x: Padded, dim: int) -> Dim:
    return x.shape[dim] if x.ndim else 1


def _subscripts(call: PaddedCall) -> list[tuple[Padded, Dim]]:
    return [(index, size) for index, size in zip(call["indices"], call["self"].shape) if index is not None]


@padding_rule("index", "_unsafe_index")
def index(call: PaddedCall) -> Array:
    return _indexed(call, *_subscripts(call)).run()


@padding_rule("index_put", "_index_put_impl", "_index_put_impl_", "_unsafe_index_put")
def index_put(call: PaddedCall) -> Array:
    uses = _subscripts(call)
    return (call if is_mask(uses[0][0].array) else _indexed(call, *uses, writes=True)).run()


@padding_rule("index_select", "index_add", "index_copy", "index_fill", "index_reduce")
def along_one_dimension(call: PaddedCall) -> Array:
    use = call["index"], _size_along(call["self"], call["dim"])
    return _indexed(call, use, writes=call.name != "index_select").run()


def _covering(x: Padded, index: Padded, but: int | None = None) -> Padded:
    """`x` is at least as long as `index`, but its bounds may be shorter."""
    if not (x.ndim and index.ndim):
        return x
    pairs = enumerate(zip(x.array.shape, index.array.shape))
    return x.fitted(
        [own if but is not None and axis == but % x.ndim else max(own, needed) for axis, (own, needed) in pairs]
    )


@padding_rule("gather")
def gather(call: PaddedCall) -> Array:
    x, dim, index = call["self"], call["dim"], call["index"]
    return _indexed(call, (index, _size_along(x, dim))).run(self=_covering(x, index, but=dim))


@padding_rule("scatter", "scatter_add", "scatter_reduce")
def scatter(call: PaddedCall) -> Array:
    index = call["index"]
    call = call.with_each(lambda source: _covering(source, index), "src")
    return _indexed(call, (index, _size_along(call["self"], call["dim"])), writes=True).run()


@padding_rule("take")
def take(call: PaddedCall) -> Array:
    row = flattened(call["self"])
    return _indexed(call, (call["index"], row.shape[0])).run(self=row)


@padding_rule("put")
def put(call: PaddedCall) -> Array:
    row, index, source = (flattened(call[name]) for name in ("self", "index", "source"))
    written = _indexed(call, (index, row.shape[0]), writes=True).run(
        self=row, index=index, source=source.fitted(index.array.shape)
    )
    return unflattened(written, call.out.shape)


@padding_rule("nonzero_static", varying=("size",))
def nonzero_static(call: PaddedCall) -> Array:
    return call.run(self=call["self"].masked(0))


@padding_rule("masked_scatter")
def masked_scatter(call: PaddedCall) -> Array:
    mask = Padded(jnp.broadcast_to(call["mask"].array, call.out.array.shape), call.out.shape).masked(False)
    source = flattened(call["source"])
    return indexing.masked_scatter(call.ctx, call["self"].array, mask.array, source.array, real(source.shape[0]))


@padding_rule("masked_scatter_backward", varying=("sizes",))
def masked_scatter_backward(call: PaddedCall) -> Array:
    grad = call["grad_output"]
    mask = Padded(jnp.broadcast_to(call["mask"].array, grad.array.shape), grad.shape).masked(False)
    return unflattened(call.run(mask=mask).reshape(-1), call.out.shape)


@padding_rule("embedding")
def look_up(call: PaddedCall) -> Array:
    return _indexed(call, (call["indices"], call["weight"].shape[0])).run()


@padding_rule("embedding_renorm")
def renormalize_rows(call: PaddedCall) -> Array:
    require_fixed(*call["self"].shape)
    return call.run(indices=call["indices"].repeating_first())


@padding_rule("embedding_dense_backward", varying=("num_weights",))
def look_up_backward(call: PaddedCall) -> Array:
    return call.run(indices=call["indices"].masked(bound(call["num_weights"])))


def _bags(call: PaddedCall) -> PaddedCall:
    """The padded bags are empty, and the padded indices are `padding_idx`, which no bag takes in."""
    indices = call["indices"]
    offsets = call.get("offsets") and call["offsets"].masked(count(indices.shape))
    return call.with_args(indices=indices.masked(call["padding_idx"]), offsets=offsets)


@padding_rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(call: PaddedCall) -> Any:
    indices, rows = call["indices"], call["weight"].shape[0]
    embedding.check_offsets(call.ctx, call["offsets"].masked(count(indices.shape)).array, count(indices.shape))
    padded = PaddedIndex(real(rows), indices.is_real(), call["padding_idx"])
    return _bags(call).with_context(padded_indices=iter([padded])).run()


@padding_rule("_embedding_bag_backward", "_embedding_bag_dense_backward", "_embedding_bag_per_sample_weights_backward")
def embedding_bag_backward(call: PaddedCall) -> Array:
    return _bags(call).with_each(lambda x: x.masked(0), "grad", "bag_size").run()


@padding_rule("lazyxla::repeat_interleave", varying=("output_size",))
def repeat_interleave(call: PaddedCall) -> Array:
    repeats, total = call.args
    return segments.repeat_interleave(call.ctx, repeats.masked(0).array, bound(total), real(total))
