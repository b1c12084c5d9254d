"""The functions of PyTorch/XLA's C++ module that programs call directly."""

from collections.abc import Sequence

import torch

from lazyxla import metrics
from lazyxla._dynamic import inspection


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share a storage."""
    return id(tensor.untyped_storage())


def _check_tensor_need_materialization(tensors: Sequence[torch.Tensor]) -> list[bool]:
    return [inspection.is_pending(tensor) for tensor in tensors]


def _get_xla_tensors_text(tensors: Sequence[torch.Tensor]) -> str:
    return inspection.graph_text(tensors)


def _get_xla_tensor_dimension_size(tensor: torch.Tensor, dim: int) -> int:
    return int(tensor.size(dim))


def _get_executed_fallback_ops() -> list[str]:
    return list(metrics.fallbacks())


def _xla_metrics_report() -> str:
    return metrics.report()
