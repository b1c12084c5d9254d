"""What the CPU's kernels do at the edges where releases or builds of PyTorch differ. The installed one is asked."""

import functools

import torch

from lazyxla import _torch_private


@functools.cache
def saturates(dtype: torch.dtype) -> bool:
    """Whether a cast of a number that is too large gives the largest of `dtype`."""
    with _torch_private.plain_dispatch():
        return bool(torch.tensor(1e30, dtype=torch.float32, device="cpu").to(dtype).float().isfinite())


@functools.cache
def rounds_float64_once(dtype: torch.dtype) -> bool:
    """Whether a cast to this narrow float is direct, and does not go through float32."""
    with _torch_private.plain_dispatch():
        just_past_a_tie = torch.tensor(1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=torch.float64, device="cpu")
        return not torch.equal(just_past_a_tie.to(dtype).float(), just_past_a_tie.float().to(dtype).float())


@functools.cache
def turns_negative_zero() -> bool:
    """Whether the angle of -0.0 is pi."""
    with _torch_private.plain_dispatch():
        return bool(torch.tensor(-0.0, dtype=torch.float32, device="cpu").angle())


@functools.cache
def fuses_resampling_positions() -> bool:
    """Whether `interpolate` rounds `step * (index + 0.5) - 0.5` once. Only then is this position not exactly 0."""
    with _torch_private.plain_dispatch():
        ramp = torch.tensor([[[0, 1]]], dtype=torch.float32, device="cpu")
        return bool(torch.ops.aten.upsample_linear1d.default(ramp, [6], False)[0, 0, 1])
