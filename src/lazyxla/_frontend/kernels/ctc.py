"""`ctc_loss` with its lengths on the device. PyTorch would make them constants, so each batch would compile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla._frontend.kernel_table import composite
from lazyxla._lowering.loss_reduction import MEAN, SUM


def _lengths(lengths: Tensor | Sequence[int], name: str, log_probs: Tensor) -> Tensor:
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    if lengths.is_floating_point() or lengths.is_complex():
        raise RuntimeError(f"ctc_loss: {name} must be integral, but got {lengths.dtype}")
    if lengths.numel() != log_probs.shape[1]:
        raise RuntimeError(f"ctc_loss: {name} must be of size batch_size")
    return lengths.to(log_probs.device, torch.int64).flatten()


def _check(log_probs: Tensor, targets: Tensor, blank: int) -> None:
    if log_probs.ndim != 3 or not log_probs.numel():
        raise RuntimeError(f"ctc_loss: log_probs must have 2 or 3 dimensions and not be empty: {log_probs.shape}")
    if log_probs.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"ctc_loss is not implemented for {log_probs.dtype}")
    if targets.ndim != 1 and targets.shape[:-1] != log_probs.shape[1:2]:
        raise RuntimeError(f"ctc_loss: targets must be concatenated or have a row for each sample: {targets.shape}")
    if not 0 <= blank < log_probs.shape[2]:
        raise RuntimeError("ctc_loss: blank must be in label range")


@composite("ctc_loss.IntList", "ctc_loss.Tensor")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    batch = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
    _check(batch, targets, blank)
    input_lengths = _lengths(input_lengths, "input_lengths", batch)
    target_lengths = _lengths(target_lengths, "target_lengths", batch)
    targets = targets.to(batch.device, torch.int64)
    losses, _ = torch.ops.aten._ctc_loss.Tensor(batch, targets, input_lengths, target_lengths, blank, zero_infinity)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == MEAN:
        return (losses / target_lengths.clamp_min(1)).mean()
    return losses.sum() if reduction == SUM else losses.reshape(log_probs.shape[1:-1])
