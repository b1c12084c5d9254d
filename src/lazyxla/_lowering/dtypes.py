"""PyTorch's dtypes and promotion rules, on JAX's arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.typing import DTypeLike

from lazyxla._lowering import cpu_habits

_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128
float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"""

TO_NUMPY: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, name): jnp.dtype(name) for name in _NAMES.split()}
TO_TORCH: dict[np.dtype[Any], torch.dtype] = {ours: theirs for theirs, ours in TO_NUMPY.items()}


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_inexact(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def opmath(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype that PyTorch computes in: float32 for the narrow floats."""
    exact = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if is_float(exact) and exact.itemsize < 4 else exact


def cast(x: Any, dtype: DTypeLike) -> Array:
    """Converts as `Tensor.to` does, and drops a weak type."""
    x = jnp.asarray(x)
    if jnp.dtype(dtype) == jnp.bool_:
        return x if x.dtype == jnp.bool_ else x != 0
    if is_complex(x.dtype) and not is_complex(dtype):
        x = x.real
    if is_float(x.dtype) and jnp.issubdtype(dtype, jnp.integer) and jnp.dtype(dtype).itemsize < 4:
        # XLA saturates, where PyTorch wraps around.
        x = lax.convert_element_type(x, jnp.int64)
    if x.dtype == jnp.bool_ and is_inexact(dtype):
        # XLA turns a product with a converted mask into a choice, where NaN times False is NaN in PyTorch.
        x = lax.convert_element_type(x, jnp.uint8)
    is_narrow = is_float(dtype) and jnp.dtype(dtype).itemsize < 4
    if is_narrow and x.dtype == jnp.float64 and cpu_habits.rounds_float64_once(TO_TORCH[jnp.dtype(dtype)]):
        x = _rounded_to_odd(x)
    if is_narrow and jnp.dtype(dtype).itemsize == 1 and x.dtype != dtype:
        x = _for_8_bits(x, jnp.dtype(dtype))
    result = lax.convert_element_type(x, dtype)
    if result.dtype == jnp.bfloat16 and x.dtype == jnp.float32:
        # Beside a large reduction XLA:CPU gives a round trip to YNNPACK, which skips it. It takes no choice.
        return jnp.where(jnp.isnan(x), result.dtype.type(np.nan), result)
    return result


def _for_8_bits(x: Array, dtype: np.dtype[Any]) -> Array:
    """PyTorch goes through float32, and for some dtypes stops at the largest number where XLA gives NaN."""
    x = lax.convert_element_type(x, jnp.float32)
    largest = float(jnp.finfo(dtype).max)
    limited = jnp.clip(x, -largest, largest) if cpu_habits.saturates(TO_TORCH[dtype]) else x
    # The choice also keeps XLA from merging the two roundings into one.
    return jnp.where(jnp.isnan(x), x + x, limited)


def _rounded_to_odd(x: Array) -> Array:
    """float64 as float32, with the last bit set if it is inexact. A narrower float is then rounded as if from `x`."""
    nearest = lax.convert_element_type(x, jnp.float32)
    is_even = lax.bitcast_convert_type(nearest, jnp.uint32) & 1 == 0
    other = jnp.nextafter(nearest, jnp.where(x > nearest.astype(x.dtype), np.float32(np.inf), np.float32(-np.inf)))
    return jnp.where(is_even & (nearest.astype(x.dtype) != x), other, nearest)


def widen(x: Any) -> Array:
    """`x` in the dtype that PyTorch computes in."""
    return cast(x, opmath(jnp.result_type(x)))


def is_number(x: Any) -> bool:
    """Whether `x` stands for a Python number rather than a tensor."""
    return isinstance(x, bool | int | float | complex) or bool(jax.typeof(x).weak_type)


def result_type(*operands: Any, default_float: DTypeLike) -> np.dtype[Any]:
    """`torch.result_type`: tensors with dimensions outrank 0-d tensors, which outrank Python numbers."""

    def stand_in(x: Any) -> Any:
        dtype = jnp.result_type(x)
        if is_number(x):
            return np.ones((), dtype).item()
        return torch.empty((1,) * min(x.ndim, 1), dtype=TO_TORCH[dtype], device="meta")

    def rank(x: Any) -> int:
        return 2 if not isinstance(x, torch.Tensor) else 1 - x.ndim

    def promote(higher: Any, lower: Any) -> torch.Tensor:
        return torch.empty((1,) * (rank(higher) == 0), dtype=torch.result_type(higher, lower), device="meta")

    # PyTorch would use the default dtype of this moment, which need not be that of the recording.
    kinds = [(is_number(x), jnp.result_type(x)) for x in operands if is_inexact(jnp.result_type(x))]
    if kinds and all(is_weak for is_weak, _ in kinds):
        has_complex = any(is_complex(dtype) for _, dtype in kinds)
        return jnp.promote_types(default_float, jnp.complex64) if has_complex else jnp.dtype(default_float)

    first, *rest = sorted(map(stand_in, operands), key=rank)
    return TO_NUMPY[functools.reduce(promote, rest, promote(first, first)).dtype]
