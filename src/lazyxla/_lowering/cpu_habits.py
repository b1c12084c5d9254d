"""Edge cases in which releases or builds of PyTorch differ. Each function tries its case on the CPU."""

import functools

import torch

from lazyxla import _torch_private


@functools.cache
def saturates(dtype: torch.dtype) -> bool:
    """Whether a cast to `dtype` turns a number that is too large into the largest finite number."""
    with _torch_private.plain_dispatch():
        return bool(torch.tensor(1e30, dtype=torch.float32, device="cpu").to(dtype).float().isfinite())


@functools.cache
def rounds_float64_once(dtype: torch.dtype) -> bool:
    """Whether a cast from float64 to the narrow float `dtype` is direct, and does not go through float32."""
    with _torch_private.plain_dispatch():
        just_past_a_tie = torch.tensor(1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=torch.float64, device="cpu")
        return not torch.equal(just_past_a_tie.to(dtype).float(), just_past_a_tie.float().to(dtype).float())


@functools.cache
def angle_of_negative_zero_is_pi() -> bool:
    """Whether `torch.angle` goes by the sign bit, and so takes -0.0 for a negative number."""
    with _torch_private.plain_dispatch():
        return bool(torch.tensor(-0.0, dtype=torch.float32, device="cpu").angle())


@functools.cache
def fuses_resampling_positions() -> bool:
    """Whether `interpolate` rounds `step * (index + 0.5) - 0.5` once, as a fused multiply-add does."""
    with _torch_private.plain_dispatch():
        # Output 1 lies at (2 / 6) * 1.5 - 0.5, which is exactly 0 only if the product is rounded first.
        ramp = torch.tensor([[[0, 1]]], dtype=torch.float32, device="cpu")
        return bool(torch.ops.aten.upsample_linear1d.default(ramp, [6], False)[0, 0, 1])
