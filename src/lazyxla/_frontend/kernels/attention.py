"""Chooses the form of attention that the CPU would, since the two forms give their results different strides.

An accelerator gives those strides too, from a form that does not hold all the scores.
"""

import torch
from torch import Tensor

from lazyxla._backend import platform
from lazyxla._frontend.kernel_table import composite, decomposition
from lazyxla._frontend.kernels import own_attention
from lazyxla._frontend.kernels.own_attention import is_same

aten = torch.ops.aten

_FUSED_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_BROADCASTS_HEADS = _ADDS_A_MISSING_BATCH = torch.__version__ >= "2.14"
#: The check of grouped attention in torch 2.11 divides by the number of heads, so zero ends the process.
_ABORTS_WITHOUT_HEADS = torch.__version__ < "2.13"


def _mask_fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    return (
        2 <= mask.ndim <= 4
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and all(is_same(size, 1) or is_same(size, full) for size, full in zip(mask.shape, scores[-mask.ndim :]))
    )


def _heads_fuse(of_query: int | torch.SymInt, of_key: int | torch.SymInt, grouped: bool) -> bool:
    if isinstance(of_query, int) and isinstance(of_key, int) and (grouped or (_BROADCASTS_HEADS and of_key == 1)):
        return of_query % of_key == 0
    return is_same(of_query, of_key)


def is_regular(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether the operands are valid, have four dimensions, and need no broadcasting but for the mask."""
    return (
        query.dtype in _FUSED_DTYPES
        and all(x.ndim == 4 and x.dtype == query.dtype for x in (query, key, value))
        and all(type(x.shape[3]) is int and not is_same(x.numel(), 0) for x in (query, key, value))
        and all(map(is_same, key.shape[:3], value.shape[:3]))
        and is_same(query.shape[0], key.shape[0])
        and query.shape[3] == key.shape[3]
        and _heads_fuse(query.shape[1], key.shape[1], grouped)
        and (mask is None or _mask_fits(mask, query, key))
    )


def _fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, grouped: bool) -> bool:
    """Whether the CPU would call its fused kernel."""
    return (
        # The switches that `sdpa_kernel` sets live under `cuda`, but the CPU obeys them too.
        torch.backends.cuda.flash_sdp_enabled()
        and not dropout_p
        and is_regular(query, key, value, mask, grouped)
        and all(is_same(x.stride(3), 1) for x in (query, key, value))
        and key.shape[3] == value.shape[3]
        and (mask is None or (mask.ndim != 3 and not mask.requires_grad))
    )


def _on_an_accelerator(
    operands: list[Tensor],
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    is_fused: bool,
) -> Tensor | None:
    """The result of `own_attention`, if that can take the place of the CPU's form."""
    switches = torch.backends.cuda
    if not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()):
        return None
    if not own_attention.can_take(*operands, mask) or not 0 <= dropout_p < 1:
        return None
    # The unfused form refuses a mask beside `is_causal`. The fused form's gradient is its own where a bias is huge.
    if mask is not None and (mask.is_floating_point() if is_fused else is_causal):
        return None
    regular = _with_four_dimensions(operands, mask)
    if regular is None or not (is_fused or is_regular(*regular, grouped)):  # The CPU fuses only regular calls.
        return None
    query, key, value, mask = regular
    # The CPU's forms would save results of their own, so the user may overwrite these tensors. A clone is free.
    mask = None if mask is None else _without_repeats(mask).clone()
    if not is_fused:
        query, key, value = query.clone(), key.clone(), value.clone()
    output = own_attention.attend(query, key, value, mask, dropout_p, is_causal, scale, is_fused=is_fused)
    return output if is_fused else output.view(*operands[0].shape[:-1], value.shape[-1]).clone()


def _with_four_dimensions(
    operands: list[Tensor], mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """With one dimension for the batch, if that takes no broadcasting."""
    query, key, value = operands
    if not 2 <= query.ndim == key.ndim == value.ndim or (mask is not None and mask.ndim > query.ndim):
        return None
    if query.ndim <= 4:
        query, key, value = (x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x for x in operands)
        return query, key, value, mask
    batch = query.shape[:-3]
    if mask is not None and mask.ndim > 3:
        is_shared = all(is_same(size, 1) for size in mask.shape[:-3])
        if not (is_shared or (mask.ndim == query.ndim and all(map(is_same, mask.shape, batch)))):
            return None
        mask = mask.flatten(0, -4)
    if not all(all(map(is_same, x.shape, batch)) for x in (key, value)):
        return None
    return query.flatten(0, -4), key.flatten(0, -4), value.flatten(0, -4), mask


def _without_repeats(mask: Tensor) -> Tensor:
    """Undoes `expand`, whose result a loop or a kernel would need written out."""
    for dim in range(0 if mask.requires_grad else mask.ndim):
        if is_same(mask.stride(dim), 0):
            mask = mask.narrow(dim, 0, 1)
    return mask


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
    if _ABORTS_WITHOUT_HEADS and enable_gqa and any(x.ndim > 2 and is_same(x.shape[-3], 0) for x in (key, value)):
        raise RuntimeError("With enable_gqa=True, key and value need at least one head before torch 2.13.")
    if _ADDS_A_MISSING_BATCH and query.ndim == key.ndim == value.ndim == 3:
        mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
        return scaled_dot_product_attention(
            query[None], key[None], value[None], mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        ).squeeze(0)
    is_fused = _fuses(query, key, value, attn_mask, dropout_p, enable_gqa)
    if platform.name() != "cpu":
        output = _on_an_accelerator([query, key, value], attn_mask, dropout_p, is_causal, scale, enable_gqa, is_fused)
        if output is not None:
            return output
        scale = own_attention.unless_default(scale, query) if is_fused else scale
    if is_fused:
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
