"""Linear layers with integer weights. Importing this defines `torch.ops.xla.quantized_matmul`."""

import torch
from torch import Tensor, nn

_NAME = "xla::quantized_matmul"
_LARGEST = torch.iinfo(torch.int8).max


def quantized_matmul(
    x: Tensor,
    w: Tensor,
    scaler: Tensor,
    zero_point: Tensor | None = None,
    block_size: int = -1,
    int4_weight: bool = False,
    quantize_activation: bool = False,
) -> Tensor:
    """`x` through a linear layer whose weights are `w * scaler - zero_point`.

    Args:
        w: int8, `[out, in]`, with `scaler` and `zero_point` `[out]`. With a `block_size` it is
            `[in / block_size, block_size, out]`, and they are `[in / block_size, out]`.
        int4_weight: cannot change the result. The weights stay int8 in memory.
        quantize_activation: rounds each row of `x` to int8 too, and multiplies integers.
    """
    if w.dtype != torch.int8:
        raise TypeError(f"The weights must be int8, but got {w.dtype}")
    expected = w.shape[:1] if block_size == -1 else w.shape[::2]
    if (w.dim() != 2 if block_size == -1 else w.shape[1:-1] != (block_size,)) or scaler.shape != expected:
        raise ValueError(f"Weights {list(w.shape)} and scales {list(scaler.shape)} do not fit block_size={block_size}")
    if block_size != -1:
        if quantize_activation:
            raise ValueError("Weights in blocks cannot be combined with quantize_activation")
        weights = w * scaler[:, None] if zero_point is None else w * scaler[:, None] - zero_point[:, None]
        return x @ weights.flatten(0, 1).to(x.dtype)
    if not quantize_activation:
        return _scaled(nn.functional.linear(x, w.to(x.dtype)), x, scaler, zero_point)
    step = (x.abs().amax(-1, keepdim=True) / _LARGEST).clamp(min=torch.finfo(x.dtype).tiny)
    rounded = (x / step).round().clamp(-_LARGEST, _LARGEST)
    product = torch.ops.aten._int_mm(rounded.to(torch.int8).reshape(-1, w.shape[1]), w.T)
    return (_scaled(product.view(*x.shape[:-1], len(w)).float(), rounded, scaler, zero_point) * step).to(x.dtype)


def _scaled(product: Tensor, x: Tensor, scaler: Tensor, zero_point: Tensor | None) -> Tensor:
    return product * scaler if zero_point is None else product * scaler - x.sum(-1, keepdim=True) * zero_point


quantized_matmul_xla = quantized_matmul
torch.library.define(_NAME, torch.library.infer_schema(quantized_matmul, mutates_args=()))
torch.library.impl(_NAME, "CompositeImplicitAutograd", quantized_matmul)


class XlaQuantizedLinear(nn.Module):
    """`quantized_matmul` as a layer without a bias. Its weights are zero until they are loaded."""

    weight: Tensor
    weight_scaler: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = -1,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        self.is_symmetric, self.block_size = is_symmetric, block_size
        self.int4_weight, self.quantize_activation = int4_weight, quantize_activation
        blocks = [] if block_size == -1 else [input_dim // block_size]
        shape = [*blocks, block_size, output_dim] if blocks else [output_dim, input_dim]
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int8))
        self.register_buffer("weight_scaler", torch.zeros(*blocks, output_dim))
        self.register_buffer("zero_point", None if is_symmetric else torch.zeros(*blocks, output_dim))

    def load_quantized_weight(self, weight: Tensor, weight_scaler: Tensor, zero_point: Tensor | None = None) -> None:
        """Takes the tensors in the shapes that `quantized_matmul` describes."""
        if self.is_symmetric and zero_point is not None:
            raise ValueError("A symmetric layer has no zero point")
        self.weight, self.weight_scaler, self.zero_point = weight, weight_scaler, zero_point

    def forward(self, x: Tensor) -> Tensor:
        """`x` through the layer."""
        options = self.block_size, self.int4_weight, self.quantize_activation
        return quantized_matmul(x, self.weight, self.weight_scaler, self.zero_point, *options)
