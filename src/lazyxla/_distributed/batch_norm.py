"""Batch norm over the batches of all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lazyxla import _torch_private
from lazyxla._distributed import differentiable, groups
from lazyxla._distributed.groups import Groups
from lazyxla._frontend.device_index import DeviceLike


def sync_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: Any,
    members: Groups,
) -> Tensor:
    """Ranks' batches may differ in size, or be empty. One collective goes forward, and one backward."""
    wide = x.float() if x.dtype.itemsize < 4 else x
    others, per_channel = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    own_count = x.numel() // x.shape[1]
    divisor = torch.sym_max(own_count, 1)

    # A mean is kept as a rough value and a small remainder, so that a large one costs no precision.
    rough = wide.detach().sum(others) / divisor
    centred = wide - rough.view(per_channel)
    remainder = centred.sum(others) / divisor
    squares = centred.square().sum(others) - remainder.square() * own_count
    own = torch.stack([torch.zeros_like(rough) + own_count, rough, remainder, squares])
    counts, roughs, remainders, squares = differentiable.all_gather(own.unsqueeze(0), 0, members).unbind(1)

    counts, roughs = counts.detach(), roughs.detach()
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    rough = (shares * roughs).sum(0)
    offsets = (roughs - rough) + remainders
    remainder = (shares * offsets).sum(0)
    squares = (squares + counts * (offsets - remainder).square()).sum(0).clamp(min=0)

    with torch.no_grad():
        for running, value in ((running_mean, rough + remainder), (running_var, squares / (count - 1).clamp(min=1))):
            if running is not None:
                running.copy_(torch.where(count > 0, running + (value - running) * momentum, running))
    scale = (squares / count.clamp(min=1) + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -remainder * scale if bias is None else bias - remainder * scale
    return ((wide - rough.view(per_channel)) * scale.view(per_channel) + shift.view(per_channel)).to(x.dtype)


class SyncBatchNorm(_torch_private.BatchNorm):
    """Batch norm for inputs of 2 to 5 dimensions, with the statistics of all ranks, or of each of `groups`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        groups: Groups = None,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.groups = groups

    def _check_input_dim(self, x: Tensor) -> None:
        if not 2 <= x.dim() <= 5:
            raise ValueError(f"expected 2D to 5D input (got {x.dim()}D input)")

    def forward(self, x: Tensor) -> Tensor:
        """In training every rank must make the call. In evaluation this is plain batch norm."""
        if not self.training or (x.is_cpu and groups.resolve(self.groups).world_size == 1):
            return super().forward(x)
        self._check_input_dim(x)
        if x.shape[1] != self.num_features:
            raise RuntimeError(f"running_mean should contain {x.shape[1]} elements not {self.num_features}")
        momentum: Tensor | float | None = self.momentum
        running = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            momentum = 1 / self.num_batches_tracked if momentum is None else momentum
        return sync_batch_norm(x, self.weight, self.bias, *running, self.eps, momentum, self.groups)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, groups: Groups = None) -> nn.Module:
        """`module`, with each batch norm replaced by a `SyncBatchNorm` that has the same parameters and buffers."""
        if isinstance(module, _torch_private.BatchNorm):
            options = (module.eps, module.momentum, module.affine, module.track_running_stats, groups)
            synced = cls(module.num_features, *options).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(synced, name, getattr(module, name))
            return synced
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, groups))
        return module


def for_torch(x: Tensor, *args: Any) -> Tensor:
    """Stands in for the function behind `nn.SyncBatchNorm`, whose last arguments are a process group and its size."""
    weight, bias, running_mean, running_var, eps, momentum, process_group, _ = args
    members = groups.among(dist.get_process_group_ranks(process_group))
    return sync_batch_norm(x, weight, bias, running_mean, running_var, eps, momentum, members)
