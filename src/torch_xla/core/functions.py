"""Collectives with gradients, and batch norm across ranks."""

import torch

from lazyxla._distributed.groups import Groups
from lazyxla.distributed import SyncBatchNorm, differentiable

__all__ = ["SyncBatchNorm", "all_gather", "all_reduce", "convert_sync_batchnorm"]

convert_sync_batchnorm = SyncBatchNorm.convert_sync_batchnorm


def all_reduce(reduce_type: str, value: torch.Tensor, scale: float = 1.0, groups: Groups = None) -> torch.Tensor:
    """The reduction of `value` over the ranks, times `scale`, with a gradient."""
    return differentiable.all_reduce(value, reduce_type, scale, groups)


def all_gather(value: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """The ranks' tensors joined along `dim`, with a gradient."""
    return differentiable.all_gather(value, dim)
