"""Chooses the form of attention that the CPU would, since the two forms give their results different strides."""

import torch
from torch import Tensor

from lazyxla._frontend.kernel_table import composite, decomposition

aten = torch.ops.aten

_FUSED_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_BROADCASTS_HEADS = _ADDS_A_MISSING_BATCH = torch.__version__ >= "2.14"
#: The check of grouped attention in torch 2.11 divides by the number of heads, so zero ends the process.
_ABORTS_WITHOUT_HEADS = torch.__version__ < "2.13"


def _same(a: int | torch.SymInt, b: int | torch.SymInt) -> bool:
    """Equal without a read, if the sizes are dynamic."""
    answer = a == b
    return answer if isinstance(answer, bool) else answer.node.statically_known_true("", 0)


def _mask_fuses(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    return (
        mask.ndim in (2, 4)
        and not mask.requires_grad
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and all(_same(size, 1) or _same(size, full) for size, full in zip(mask.shape, scores[-mask.ndim :]))
    )


def _heads_fuse(of_query: int | torch.SymInt, of_key: int | torch.SymInt, grouped: bool) -> bool:
    if isinstance(of_query, int) and isinstance(of_key, int) and (grouped or (_BROADCASTS_HEADS and of_key == 1)):
        return of_query % of_key == 0
    return _same(of_query, of_key)


def _fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether the CPU's fused kernel takes these operands."""
    return (
        query.dtype in _FUSED_DTYPES
        and all(x.ndim == 4 and x.dtype == query.dtype and _same(x.stride(3), 1) for x in (query, key, value))
        and all(type(x.shape[3]) is int and not _same(x.numel(), 0) for x in (query, key, value))
        and all(map(_same, key.shape, value.shape))
        and _same(query.shape[0], key.shape[0])
        and query.shape[3] == key.shape[3]
        and _heads_fuse(query.shape[1], key.shape[1], grouped)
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
    if _ABORTS_WITHOUT_HEADS and enable_gqa and any(x.ndim > 2 and _same(x.shape[-3], 0) for x in (key, value)):
        raise RuntimeError("With enable_gqa=True, key and value need at least one head before torch 2.13.")
    if _ADDS_A_MISSING_BATCH and query.ndim == key.ndim == value.ndim == 3:
        mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
        return scaled_dot_product_attention(
            query[None], key[None], value[None], mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        ).squeeze(0)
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
    if any(isinstance(size, torch.SymInt) for x in (query, key, value, attn_mask) if x is not None for size in x.shape):
        mask = _additive(attn_mask, query.dtype)
        return aten._scaled_dot_product_attention_math.default(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    # On this device, PyTorch's own function checks the arguments and takes the math form.
    return aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@decomposition("_nested_tensor_from_mask_left_aligned")
def _suits_nested_tensor(source: Tensor, mask: Tensor) -> bool:
    """Keeps `nn.TransformerEncoder` from turning a padded batch into a nested tensor, which the device lacks."""
    return False
