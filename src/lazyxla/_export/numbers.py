"""Python's arithmetic on sizes and on items of tensors. At run time a number is a weakly typed 0-d array."""

import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import Array
from jax.typing import ArrayLike

from lazyxla import _jax_private
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.elementwise import exact_divide_by_scalar

_DTYPES = {"b": jnp.bool_, "i": jnp.int64, "u": jnp.int64, "c": jnp.complex128}
#: The functions on numbers that arrays do not have as operators, or have with another meaning.
ON_ARRAYS: dict[object, Callable[..., Array]] = {
    operator.truediv: lambda x, y: exact_divide_by_scalar(cast(x, jnp.float64), y),
    torch.sym_max: jnp.maximum,
    torch.sym_min: jnp.minimum,
    torch.sym_not: jnp.logical_not,
    torch.sym_ite: jnp.where,
    torch.sym_float: lambda x: cast(x, jnp.float64),
    torch.sym_sqrt: lambda x: jnp.sqrt(cast(x, jnp.float64)),
    torch.sym_int: lambda x: cast(x, jnp.int64),
    math.trunc: lambda x: cast(x, jnp.int64),
    math.floor: lambda x: cast(jnp.floor(x), jnp.int64),
    math.ceil: lambda x: cast(jnp.ceil(x), jnp.int64),
}


def number(value: ArrayLike) -> Array:
    """A number, a size or a tensor's only element, in the precision that Python has."""
    x = jnp.asarray(value).reshape(())
    return _jax_private.weaken(cast(x, _DTYPES.get(x.dtype.kind, jnp.float64)))


def is_arithmetic(function: object) -> bool:
    """Whether `compute` takes this target of an FX node, such as `operator.add` or `math.floor`."""
    return function in ON_ARRAYS or getattr(function, "__module__", "") == "_operator"


def compute(function: Callable[..., Array], *operands: ArrayLike) -> Array:
    return number(ON_ARRAYS.get(function, function)(*map(number, operands)))
