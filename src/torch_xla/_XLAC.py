"""The functions of PyTorch/XLA's C++ module that programs call directly."""

from collections.abc import Sequence

import torch

from lazyxla import metrics, spmd
from lazyxla._backend import dumps
from lazyxla._engine.scope import scope
from lazyxla._frontend import inspection
from torch_xla import _left_out
from torch_xla._dimension_size import DimensionSize

__getattr__ = _left_out.attributes_of(__name__)
_get_xla_sharding_spec = spmd.sharding_text
_get_xla_tensors_text = inspection.graph_text


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share a storage."""
    return id(tensor.untyped_storage())


def _check_tensor_need_materialization(tensors: Sequence[torch.Tensor]) -> list[bool]:
    return [inspection.is_pending(tensor) for tensor in tensors]


def _get_xla_tensor_dimension_size(tensor: torch.Tensor, dim: int) -> int:
    """An integer that also serves as a 0-d tensor."""
    return DimensionSize(int(tensor.size(dim)))


def _get_executed_fallback_ops() -> list[str]:
    return list(metrics.fallbacks())


def _xla_metrics_report() -> str:
    return metrics.report()


def _get_xla_tensors_hlo(tensors: Sequence[torch.Tensor]) -> str:
    return dumps.render(inspection.program_of(tensors), "hlo")


def _set_allow_execution(allowed: bool) -> None:
    """While it is off, whatever would launch a program on this thread raises."""
    scope.set_launch_ban("_set_allow_execution(False) forbids execution", not allowed)
