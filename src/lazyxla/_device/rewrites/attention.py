"""Chooses the form of attention that the CPU would, since the two forms give their results different strides."""

import torch
from torch import Tensor

from lazyxla._device.kernels import composite, decomposition

aten = torch.ops.aten

_FUSED_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def _has_symbolic_size(*tensors: Tensor | None) -> bool:
    return any(isinstance(size, torch.SymInt) for tensor in tensors if tensor is not None for size in tensor.shape)


def _mask_fuses(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    return (
        mask.ndim in (2, 4)
        and not mask.requires_grad
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and all(size in (1, full) for size, full in zip(mask.shape, scores[-mask.ndim :]))
    )


def _fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether the CPU's fused kernel takes these operands."""
    return (
        query.dtype in _FUSED_DTYPES
        and all(x.ndim == 4 and x.dtype == query.dtype and x.stride(3) == 1 and x.numel() for x in (query, key, value))
        and key.shape == value.shape
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1])
        and (mask is None or _mask_fuses(mask, query, key))
    )


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, -torch.inf).to(dtype)


@composite("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if _has_symbolic_size(query, key, value, attn_mask):
        mask = _additive(attn_mask, query.dtype)
        return aten._scaled_dot_product_attention_math.default(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    # The switches that `sdpa_kernel` sets live under `cuda`, but the CPU obeys them too.
    if torch.backends.cuda.flash_sdp_enabled() and not dropout_p and _fuses(query, key, value, attn_mask, enable_gqa):
        return aten._scaled_dot_product_flash_attention_for_cpu.default(
            query, key, value, 0.0, is_causal, attn_mask=_additive(attn_mask, query.dtype), scale=scale
        )[0]
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError(
            "No available kernel for scaled_dot_product_attention: the xla device has SDPBackend.MATH, which is "
            "disabled, and SDPBackend.FLASH_ATTENTION, which is disabled or does not take these arguments."
        )
    # On this device, PyTorch's own function checks the arguments and takes the math form.
    return aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@decomposition("_nested_tensor_from_mask_left_aligned")
def _suits_nested_tensor(source: Tensor, mask: Tensor) -> bool:
    """Keeps `nn.TransformerEncoder` from turning a padded batch into a nested tensor, which the device lacks."""
    return False
