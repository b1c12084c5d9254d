"""Importing this defines `torch.ops.xla.dynamo_mark_sharding`, a `mark_sharding` that does not break Dynamo's graph."""

import ast
from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla import spmd


@torch.library.custom_op("xla::dynamo_mark_sharding", mutates_args=())
def _mark(
    input: Tensor, device_ids: Sequence[int], mesh_shape: Sequence[int], axis_names: str, partition_spec: str
) -> Tensor:
    """The names and the spec are written as Python, such as "('data', None)". Marks the input, and a copy of it."""
    mesh, spec = spmd.Mesh(device_ids, mesh_shape, ast.literal_eval(axis_names)), ast.literal_eval(partition_spec)
    return spmd.mark_sharding(spmd.mark_sharding(input, mesh, spec).clone(), mesh, spec)


_mark.register_fake(lambda input, *_: torch.empty_like(input))
_mark.register_autograd(lambda _, grad: (grad, None, None, None, None))
# Programs seldom use the result.
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_mark_sharding.default)
