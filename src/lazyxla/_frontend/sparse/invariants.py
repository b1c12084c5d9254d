"""Checks COO tensors that are said to be coalesced. PyTorch does that with a helper that this device cannot provide."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.sparse import check_sparse_tensor_invariants

from lazyxla import _torch_private
from lazyxla._frontend.kernel_table import composite, declare
from lazyxla._frontend.op_rules import DEVICE_KEY
from lazyxla._frontend.sparse.table import COO

_validate = _torch_private.composite_kernel(torch.ops.aten._validate_sparse_coo_tensor_args.default)


@composite("_validate_sparse_coo_tensor_args")
def validate(indices: Tensor, values: Tensor, size: list[int], is_coalesced: bool | None = None, *rest: object) -> None:
    _validate(indices, values, size, None, *rest)
    if is_coalesced:
        shape_only = torch.empty((), dtype=values.dtype, device="cpu").expand(values.shape)
        _validate(indices.cpu(), shape_only, size, True, *rest)


@_torch_private.hide_from_dynamo
def _build(name: str, indices: Tensor, values: Tensor, *size: list[int], **options: Any) -> Any:
    theirs = _torch_private.composite_kernel(_torch_private.find_op(f"aten::{name}"))
    if not (options.get("is_coalesced") and check_sparse_tensor_invariants.is_enabled()):
        return theirs(indices, values, *size, **options)
    with check_sparse_tensor_invariants(False):
        made = theirs(indices, values, *size, **options)
    validate(indices, values, list(made.shape), True)
    return made


for _name in "sparse_coo_tensor.indices_size", "_sparse_coo_tensor_unsafe":
    composite(_name)(functools.partial(_build, _name))
    declare(_name, functools.partial(_build, _name), COO + DEVICE_KEY)
