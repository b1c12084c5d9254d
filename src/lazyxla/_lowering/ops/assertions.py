"""Assertions on a tensor's value, which raise at a later read."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import lowering

_DEFAULT_MESSAGE = "Expected Tensor with single nonzero value, but got zero"


@lowering("_assert_async", "_assert_async.msg")
def assert_async(ctx: Context, condition: Array, message: str = _DEFAULT_MESSAGE) -> None:
    ctx.check(~cast(condition, jnp.bool_), 0, RuntimeError, message or "Assertion is failed")


@lowering("_functional_assert_async.msg")
def functional_assert_async(ctx: Context, condition: Array, message: str, token: Array) -> Array:
    assert_async(ctx, condition, message)
    return token
