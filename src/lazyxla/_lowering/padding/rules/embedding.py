"""Looking up rows of a table. A padded index belongs to no bag, and adds to no row's gradient."""

from typing import Any

from jax import Array

from lazyxla._lowering.context import PaddedIndex
from lazyxla._lowering.ops import embedding
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import bound, count, real


@padding_rule("embedding")
def look_up(call: PaddedCall) -> Array:
    return call.indexing((call["indices"], call["weight"].shape[0])).run()


@padding_rule("embedding_renorm")
def renormalize_rows(call: PaddedCall) -> Array:
    call = call.indexing((call["indices"], call["self"].shape[0]), writes=True)
    return call.masked(0, "self", along=[1]).run()


@padding_rule("embedding_dense_backward", varying=("num_weights",))
def look_up_backward(call: PaddedCall) -> Array:
    return call.masked(bound(call["num_weights"]), "indices").run()


def _without_padded_bags(call: PaddedCall) -> PaddedCall:
    """The padded bags are empty, and the padded indices are `padding_idx`, which no bag takes in."""
    return call.masked(count(call["indices"].shape), "offsets").masked(call["padding_idx"], "indices")


@padding_rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(call: PaddedCall) -> Any:
    call, indices = _without_padded_bags(call), call["indices"]
    embedding.check_offsets(call.ctx, call["offsets"].array, count(indices.shape))
    padded = PaddedIndex(real(call["weight"].shape[0]), indices.is_real(), call["padding_idx"])
    return call.with_context(padded_indices=iter([padded])).run()


@padding_rule("_embedding_bag_backward", "_embedding_bag_dense_backward", varying=("num_weights",))
@padding_rule("_embedding_bag_per_sample_weights_backward")
def embedding_bag_backward(call: PaddedCall) -> Array:
    call = _without_padded_bags(call).masked(0, "grad", "weight", "bag_size")
    bags = len(call["grad"].array)
    return call.with_each(lambda sizes: sizes.fitted([bags]), "bag_size").run()
