"""PyTorch's dtypes and promotion rules, on JAX's arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering import bfloat16, cpu_habits

_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128
float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"""

TO_NUMPY: dict[torch.dtype, np.dtype] = {getattr(torch, name): jnp.dtype(name) for name in _NAMES.split()}
TO_TORCH: dict[np.dtype, torch.dtype] = {ours: theirs for theirs, ours in TO_NUMPY.items()}


def is_float(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a real float. NumPy's own test misses bfloat16 and the 8-bit floats."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: DTypeLike) -> bool:
    """Whether `dtype` is complex64 or complex128."""
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_inexact(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a real or a complex float."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def opmath(dtype: DTypeLike) -> np.dtype:
    """The dtype that PyTorch computes in: float32 for the narrow floats."""
    exact = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if is_float(exact) and exact.itemsize < 4 else exact


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """Converts `x` as `Tensor.to` does. The result is never weakly typed, so it promotes as a tensor does."""
    x = jnp.asarray(x)
    if jnp.dtype(dtype) == jnp.bool_:
        return x if x.dtype == jnp.bool_ else x != 0
    if is_complex(x.dtype) and not is_complex(dtype):
        x = x.real
    if is_float(x.dtype) and jnp.issubdtype(dtype, jnp.integer) and jnp.dtype(dtype).itemsize < 4:
        # XLA saturates, where PyTorch wraps around.
        x = lax.convert_element_type(x, jnp.int64)
    if x.dtype == jnp.bool_ and is_inexact(dtype):
        # XLA turns a product with a converted mask into a select, but NaN times False is NaN in PyTorch.
        x = lax.convert_element_type(x, jnp.uint8)
    is_narrow = is_float(dtype) and jnp.dtype(dtype).itemsize < 4
    if is_narrow and x.dtype == jnp.float64 and cpu_habits.rounds_float64_once(TO_TORCH[jnp.dtype(dtype)]):
        x = _rounded_to_odd(x)
    elif x.dtype == jnp.float64 and jnp.dtype(dtype) == jnp.float16:
        # PyTorch rounds twice here, and XLA only once on a processor with AVX512-FP16. The select keeps the two apart.
        x = lax.convert_element_type(x, jnp.float32)
        x = jnp.where(jnp.isnan(x), x + x, x)
    if is_narrow and jnp.dtype(dtype).itemsize == 1 and x.dtype != dtype:
        x = _before_8_bit_cast(x, jnp.dtype(dtype))
    if x.dtype == jnp.float32 and jnp.dtype(dtype) == jnp.bfloat16:
        return bfloat16.rounded(x)
    return lax.convert_element_type(x, dtype)


def _before_8_bit_cast(x: Array, dtype: np.dtype) -> Array:
    """PyTorch goes through float32, and for some dtypes stops at the largest number where XLA gives NaN."""
    x = lax.convert_element_type(x, jnp.float32)
    largest = float(jnp.finfo(dtype).max)
    limited = jnp.clip(x, -largest, largest) if cpu_habits.saturates(TO_TORCH[dtype]) else x
    # The select also keeps XLA from merging the two roundings into one.
    return jnp.where(jnp.isnan(x), x + x, limited)


def _rounded_to_odd(x: Array) -> Array:
    """float64 as float32, with the last bit set if it is inexact. A narrower float is then rounded as if from `x`."""
    nearest = lax.convert_element_type(x, jnp.float32)
    is_even = lax.bitcast_convert_type(nearest, jnp.uint32) & 1 == 0
    other = jnp.nextafter(nearest, jnp.where(x > nearest.astype(x.dtype), np.float32(np.inf), np.float32(-np.inf)))
    return jnp.where(is_even & (nearest.astype(x.dtype) != x), other, nearest)


def widen(x: ArrayLike) -> Array:
    """`x` in the dtype that PyTorch computes in."""
    return cast(x, opmath(jnp.result_type(x)))


def is_number(x: ArrayLike) -> bool:
    """Whether `x` stands for a Python number rather than a tensor."""
    return isinstance(x, bool | int | float | complex) or bool(jax.typeof(x).weak_type)


def result_type(x: Array, y: Array, default_float: DTypeLike) -> np.dtype:
    """`torch.result_type`: tensors with dimensions outrank 0-d tensors, which outrank Python numbers."""
    # PyTorch would use the default dtype of this moment, which need not be that of the recording.
    inexact = [operand for operand in (x, y) if is_inexact(jnp.result_type(operand))]
    if inexact and all(map(is_number, inexact)):
        has_complex = any(is_complex(jnp.result_type(number)) for number in inexact)
        return jnp.promote_types(default_float, jnp.complex64) if has_complex else jnp.dtype(default_float)
    return TO_NUMPY[torch.result_type(_stand_in(x), _stand_in(y))]


def _stand_in(x: Array) -> torch.Tensor | complex:
    """A Python number or an empty tensor that PyTorch promotes as it would `x`."""
    if is_number(x):
        return np.ones((), jnp.result_type(x)).item()
    return torch.empty((1,) * min(x.ndim, 1), dtype=TO_TORCH[jnp.result_type(x)], device="meta")
