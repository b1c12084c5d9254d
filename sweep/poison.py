"""Fills all padding with junk, so that padding which reaches a result, or a check, shows."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._engine import refitting
from lazyxla._ir.nested import flatten
from lazyxla._ir.padding import PaddedSpec, Variable
from lazyxla._lowering import trace
from lazyxla._lowering.padding.call import lower_padded


def junk(dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """NaN alone would not do, since some ops skip it. Integers are bad indices, a bad divisor and a good index."""
    if dtype == np.bool_:
        values = [True, True, False]
    elif jnp.issubdtype(dtype, jnp.integer):
        values = [np.iinfo(dtype).max, np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max // 3]
    else:
        values = [np.nan, np.inf, np.nan, -np.inf, np.nan, 0.75, -6e4]
    return np.resize(np.array(values, dtype), shape)


def _padded_on_host(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    host = junk(value.dtype, shape)
    host[tuple(map(slice, value.shape))] = value
    return host


def _poisoned(x: Array, spec: PaddedSpec, variables: Sequence[Array]) -> Array:
    for axis, size in enumerate(spec.shape):
        if isinstance(size, Variable):
            along = [length if other == axis else 1 for other, length in enumerate(x.shape)]
            is_real = np.arange(x.shape[axis]).reshape(along) < variables[size.index]
            x = jnp.where(is_real, x, junk(x.dtype, along))
    return x


def _lower_padded(ctx: Any, args: Sequence[object], outs: Sequence[object], inputs: Sequence[Array]) -> Any:
    specs = [arg for arg in flatten(args) if isinstance(arg, PaddedSpec) and arg.is_input]
    variables = inputs[len(specs) :]
    return lower_padded(
        ctx, args, outs, [*(_poisoned(x, spec, variables) for x, spec in zip(inputs, specs)), *variables]
    )


@contextlib.contextmanager
def poisoned_padding() -> Iterator[None]:
    """Poisons the inputs of each program, and those of each padded op that is traced in the block."""
    with (
        mock.patch.object(refitting, "padded_on_host", _padded_on_host),
        mock.patch.object(trace, "lower_padded", _lower_padded),
    ):
        yield
