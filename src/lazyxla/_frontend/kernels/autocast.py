"""`torch.autocast("xla")`: bfloat16 by default, with CUDA's rules for which ops run in which precision.

Casts of weights are not cached, whatever `cache_enabled` says: XLA merges equal casts within a program, and a
weight that is updated inside the region is never stale.
"""

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import kernel_table, storage
from lazyxla._frontend.op_rules import AUTOCAST_KEY
from lazyxla._ir.nested import map_to_lists
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload, tree_leaves

#: Calls an op, given its arguments, while autocast is off.
Rule = Callable[[OpOverload, tuple[object, ...], dict[str, object]], object]


def _is_eligible(value: object) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and storage.is_xla(value)
    )


def _call_in(dtype: torch.dtype, op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    def cast(value: object) -> object:
        return value.to(dtype) if _is_eligible(value) and value.dtype != dtype else value

    return op(*map_to_lists(cast, args), **dict(zip(kwargs, map_to_lists(cast, kwargs.values()))))


def _in_lower_precision(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return _call_in(torch.get_autocast_dtype("xla"), op, args, kwargs)


def in_float32(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return _call_in(torch.float32, op, args, kwargs)


def _in_widest(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    lower = torch.get_autocast_dtype("xla")
    all_lower = all(value.dtype == lower for value in tree_leaves((args, kwargs)) if _is_eligible(value))
    return _call_in(lower if all_lower else torch.float32, op, args, kwargs)


def _to_float32_by_default(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    bound = schemas.bind(op, args, kwargs)
    if bound["dtype"] is None and _is_eligible(args[0]):
        bound["dtype"] = torch.float32
    return schemas.call(op, bound)


def _refuse(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Pass the logits to "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss, which are safe, or leave the autocast region first."
    )


RULES: dict[Rule, str] = {
    _in_lower_precision: """_convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv
        linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
        scaled_dot_product_attention""",
    in_float32: """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
        pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
        norm.Scalar norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
        cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
        margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa linalg_matrix_sqrth""",
    _to_float32_by_default: """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList""",
    _in_widest: "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
    _refuse: "binary_cross_entropy",
}


def call_while_off(rule: Rule, op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    torch.set_autocast_enabled("xla", False)
    try:
        return rule(op, args, kwargs)
    finally:
        torch.set_autocast_enabled("xla", True)


def declare(name: str, rule: Rule) -> None:
    op = _torch_private.find_op(name)
    kernel_table.declare(name, lambda *args, **kwargs: call_while_off(rule, op, args, kwargs), AUTOCAST_KEY)


def declare_kernels() -> None:
    for rule, names in RULES.items():
        for name in (f"aten::{name}" for name in names.split()):
            # The list varies a little with PyTorch's version.
            if _torch_private.is_op(name) and _torch_private.has_kernel(name, "AutocastCUDA"):
                declare(name, rule)
