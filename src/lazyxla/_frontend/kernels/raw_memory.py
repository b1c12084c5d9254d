"""Ops whose C++ uses a tensor's address whatever its device, though no memory lies at that of a device tensor."""

from functools import partial

from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import aliasing, fallback, storage
from lazyxla._frontend.kernel_table import composite, decomposition
from lazyxla._frontend.kernels.refusals import refuse

ON_THE_CPU = """_rowwise_prune _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_initialize_state_
    _sobol_engine_scramble_ choose_qparams_optimized"""
#: These make or take weights in the private formats of the CPU's quantized kernels.
QUANTIZED = """_saturate_weight_to_fp16 _wrapped_linear_prepack _wrapped_quantized_linear_prepacked
    fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight.out fbgemm_linear_fp16_weight_fp32_activation
    fbgemm_linear_fp16_weight_fp32_activation.out fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation
    fbgemm_linear_quantize_weight fbgemm_pack_gemm_matrix_fp16 fbgemm_pack_quantized_matrix
    fbgemm_pack_quantized_matrix.KN"""


@decomposition("_lazy_clone")
def lazy_clone(source: Tensor) -> Tensor:
    _, _, layout, offset = storage.locate(source)
    result = aliasing.restride(source.new_empty(0), layout, storage.clone(source.untyped_storage()), offset)
    _torch_private.copy_flags(result, source)
    return result


@composite("_reshape_from_tensor")
def reshape_from_tensor(source: Tensor, shape: Tensor) -> Tensor:
    return source.reshape(shape.tolist())


def _on_the_cpu(name: str, /, *args: object, **kwargs: object) -> object:
    return fallback.kernel(_torch_private.find_op(f"aten::{name}"), *args, **kwargs)


for name in ON_THE_CPU.split():
    composite(name)(partial(_on_the_cpu, name))
composite(*QUANTIZED.split())(partial(refuse, "quantized"))
