"""Matrix products that accumulate as PyTorch's do, in the forms that each platform runs fastest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lazyxla._lowering import processor
from lazyxla._lowering.axes import surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath, widen
from lazyxla._lowering.fusion import LEAST_LIBRARY_REDUCTION, in_row_major_order, unfused

#: YNNPACK shares a product among threads only above this many multiplications for each matrix of the batch.
_MOST_FOR_ONE_THREAD = 1 << 24
#: Below this many multiplications in all, waking another thread gains nothing.
_LEAST_FOR_THREADS = 1 << 24
#: With fewer elements in the two operands, widening them costs next to nothing.
_LEAST_FOR_BFLOAT16 = 1 << 12


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    """None leaves it to `jax_scope`. A narrow float has no bits to lose, and "highest" could slow its kernel."""
    return None if opmath(dtype) == dtype else lax.Precision.DEFAULT


def multiplied_as(precision: str, x: Array) -> Array:
    """An operand of a product or a convolution, in the dtype that this field of `Precision` asks for."""
    return cast(x, jnp.bfloat16) if precision == "bfloat16" and x.dtype == jnp.float32 else x


def wide_matmul(a: Array, b: Array) -> Array:
    """`a @ b`, accumulated and left in the dtype that PyTorch computes in."""
    return jnp.matmul(a, b, precision=precision_for(a.dtype), preferred_element_type=opmath(a.dtype))


def wide_einsum(spec: str, a: Array, b: Array) -> Array:
    """`einsum`, accumulated and left in the dtype that PyTorch computes in."""
    return jnp.einsum(spec, a, b, precision=precision_for(a.dtype), preferred_element_type=opmath(a.dtype))


def keep_transpose(ctx: Context, a: Array) -> Array:
    """Keeps a transpose from being folded into the product whose left operand is `a`.

    XLA:CPU gives a product with a transposed left operand, such as every weight gradient, to Eigen. It is faster
    to copy the operand and use YNNPACK, XLA:CPU's other library. An operand that is not transposed is not copied.
    """
    return lax.optimization_barrier(a) if ctx.platform == "cpu" and a.ndim > 1 else a


def transposed(ctx: Context, y: Array) -> Array:
    """`y.mT`, for the result of a product. A transpose is as fast as a copy, unless it is fused with a cast."""
    return unfused(ctx, jnp.matrix_transpose, keep_transpose(ctx, y))


def product(ctx: Context, spec: str, a: Array, b: Array) -> Array:
    """`wide_einsum` of matrices or batches of them, in the form that the platform multiplies fastest.

    On the CPU `spec` should sum the last axis of `a`, and one of the last two of `b`.
    """
    if ctx.platform != "cpu":
        return wide_einsum(spec, *(multiplied_as(ctx.options.precision.products, x) for x in (a, b)))
    if a.dtype != jnp.bfloat16:
        return wide_einsum(spec, keep_transpose(ctx, a), b)
    is_large = surely_at_most(_LEAST_FOR_BFLOAT16, a.size + b.size)
    if not (is_large and processor.multiplies_bfloat16()) or ctx.options.is_partitioned:
        return wide_einsum(spec, keep_transpose(ctx, widen(a)), widen(b))
    # XLA:CPU widens both operands if either comes straight from a transpose, even through a barrier.
    a, b = (in_row_major_order(lax.optimization_barrier(x)) for x in (a, b))
    return wide_einsum(spec, a, b)


def writes_narrow(ctx: Context, dtype: DTypeLike) -> bool:
    """Whether a product should give this narrow dtype itself. It accumulates in float32 all the same.

    cuBLAS would write a wide result to memory, where the other platforms' compilers cast it on its way there.
    An export, which has no chip, may run on the CPU too.
    """
    return ctx.platform == "cuda" and ctx.options.chip is not None and dtype in (jnp.bfloat16, jnp.float16)


def threaded_einsum(ctx: Context, spec: str, a: Array, b: Array, then: Callable[[Array], Array] = lambda y: y) -> Array:
    """`then(product(ctx, spec, a, b))` for batches of matrices, with the batch shared among the CPU's threads.

    YNNPACK takes a batch of small products on one thread, unless it also gets an elementwise op that follows them,
    and XLA gives it such an op only along with a reduction. So the result is multiplied by the largest of many ones.
    `then` runs in YNNPACK too, whose `maximum` and casts are inexact, so it should be plain arithmetic.
    """
    if ctx.platform != "cpu":
        return then(product(ctx, spec, a, b))
    shape = jax.eval_shape(lambda: wide_einsum(spec, a, b)).shape
    work, each = a.size * shape[-1], math.prod(a.shape[-2:]) * shape[-1]
    is_serial = work > each and each <= _MOST_FOR_ONE_THREAD and min(shape[-2:]) > 1
    if a.dtype not in (jnp.float32, jnp.bfloat16) or work < _LEAST_FOR_THREADS or not is_serial:
        return then(product(ctx, spec, a, b))
    ones = jnp.ones(LEAST_LIBRARY_REDUCTION, jnp.float32)
    return unfused(ctx, lambda ones: then(product(ctx, spec, a, b) * ones.max()), ones, work)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`torch.nn.functional.linear`."""
    y = wide_einsum("...i,oi->...o", x, weight)
    return cast(y if bias is None else y + widen(bias), x.dtype)
