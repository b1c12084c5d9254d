"""What a platform's compiler lacks, although JAX lowers it. An op that needs such a thing runs on the CPU."""

from collections.abc import Iterable

import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from lazyxla._lowering.registry import Unsupported

_MISSING_DTYPES = {"tpu": {"complex128"}}
#: By primitive. A TPU computes a 64-bit number as a pair of 32-bit ones, but not in these primitives.
_MISSING_OPERANDS = {
    "tpu": {
        "bitcast_convert_type": {"float64"},
        "conv_general_dilated": {"int64", "uint64"},
        "dot_general": {"int64", "uint64"},
        "lu": {"float64"},
    },
}


def _dtypes(values: Iterable[object]) -> set[str]:
    return {str(getattr(value, "dtype", None)) for value in values}


def lacks(platform: str, dtype: np.dtype) -> bool:
    """Whether the platform cannot even hold an array of `dtype`."""
    return str(dtype) in _MISSING_DTYPES.get(platform, ())


def check_types(platform: str, values: Iterable[object]) -> None:
    """Raises `Unsupported` if any of these arrays or abstract values has a dtype that the platform lacks."""
    if platform in _MISSING_DTYPES and (missing := _dtypes(values) & _MISSING_DTYPES[platform]):
        raise Unsupported(f"a {platform.upper()} has no {min(missing)}")


def check_program(platform: str, program: Jaxpr) -> None:
    """Raises `Unsupported` if `program` uses a dtype, or a primitive on a dtype, that the platform lacks."""
    if platform not in _MISSING_OPERANDS:
        return
    for equation in program.eqns:
        name, values = equation.primitive.name, [value.aval for value in (*equation.invars, *equation.outvars)]
        check_types(platform, values)
        if missing := _dtypes(values) & _MISSING_OPERANDS[platform].get(name, set()):
            raise Unsupported(f"a {platform.upper()} has no {name} of {min(missing)}")
        for part in jaxprs_in_params(equation.params):
            check_program(platform, part)
