"""The sparse gradient of a bag of embeddings."""

import torch
from torch import Tensor

from lazyxla._frontend.kernel_table import declare
from lazyxla._frontend.recorder import recording_kernel
from lazyxla._frontend.sparse.entries import segment_of_each

_dense_gradient = recording_kernel("aten::_embedding_bag_backward", "aten::_embedding_bag_backward")


def embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, *rest: object) -> object:
    sizes, _winners, num_weights, scales_by_frequency, mode, is_sparse, *last = rest
    if not is_sparse:
        return _dense_gradient(grad, indices, offsets, bags, *rest)
    bags = segment_of_each(offsets, indices.shape[0]).to(indices.dtype)  # The forward pass of a sum may leave it empty.
    return torch.ops.aten._embedding_bag_sparse_backward.default(
        grad, indices, offsets, bags, sizes, num_weights, scales_by_frequency, mode, *last
    )


declare("_embedding_bag_backward", embedding_bag_backward)
