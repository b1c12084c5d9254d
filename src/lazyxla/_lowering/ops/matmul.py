"""Matrix and vector products."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_float, opmath, widen
from lazyxla._lowering.fusion import LEAST_LIBRARY_REDUCTION, unfused
from lazyxla._lowering.ops.activations import relu
from lazyxla._lowering.registry import lowering

_FACTORS = ("beta", "alpha")

#: YNNPACK shares a product among threads only above this many multiplications for each matrix of the batch.
_MOST_FOR_ONE_THREAD = 1 << 24
#: Below this many multiplications in all, waking another thread gains nothing.
_LEAST_FOR_THREADS = 1 << 24
#: Up to this many rows, copying the right operand into YNNPACK's layout is a large part of a product.
_FEW_ROWS = 64
#: The elements of a matrix that is worth an effort not to copy.
_LARGE = 1 << 16


def product(a: Array, b: Array) -> Array:
    """`a @ b`, accumulated and left in the dtype that PyTorch computes in."""
    return jnp.matmul(a, b, preferred_element_type=opmath(a.dtype))


def contract(spec: str, a: Array, b: Array) -> Array:
    """`einsum`, accumulated and left in the dtype that PyTorch computes in."""
    return jnp.einsum(spec, a, b, preferred_element_type=opmath(a.dtype))


def row_major(ctx: Context, a: Array) -> Array:
    """Keeps a transpose from being folded into the product whose left operand is `a`.

    XLA:CPU gives a product with a transposed left operand, such as every weight gradient, to Eigen. Copying the
    operand and using YNNPACK is up to twice as fast. An operand that is not transposed is not copied.
    """
    return lax.optimization_barrier(a) if ctx.platform == "cpu" and a.ndim > 1 else a


def batched(ctx: Context, spec: str, a: Array, b: Array, then: Callable[[Array], Array] = lambda y: y) -> Array:
    """`then(contract(spec, a, b))` for batches of matrices, with the batch shared among the CPU's threads.

    YNNPACK takes a batch of small products on one thread, unless it also gets an elementwise op that follows them,
    and XLA gives it such an op only along with a reduction. So the result is multiplied by the largest of many ones.
    `then` runs in YNNPACK too, whose `maximum` and casts are inexact, so it should be plain arithmetic.
    """
    if ctx.platform != "cpu":
        return then(contract(spec, a, b))
    shape = jax.eval_shape(lambda: contract(spec, a, b)).shape
    work, each = a.size * shape[-1], math.prod(a.shape[-2:]) * shape[-1]
    is_serial = work > each and each <= _MOST_FOR_ONE_THREAD and min(shape[-2:]) > 1
    if a.dtype != jnp.float32 or work < _LEAST_FOR_THREADS or not is_serial:
        return then(contract(spec, a, b))
    ones = jnp.ones(LEAST_LIBRARY_REDUCTION, a.dtype)
    return unfused(ctx, lambda ones: then(contract(spec, a, b) * ones.max()), ones, work)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`torch.nn.functional.linear`."""
    y = contract("...i,oi->...o", x, weight)
    return cast(y if bias is None else y + widen(bias), x.dtype)


def _blend(x: Array, update: Array, beta: Array, alpha: Array) -> Array:
    """`beta * x + alpha * update`. A zero `beta` ignores `x`, even where it is NaN."""
    x, beta, alpha = (cast(operand, update.dtype) for operand in (x, beta, alpha))
    return jnp.where(beta == 0, jnp.zeros_like(x), beta * x) + alpha * update


@lowering("mm", "bmm", "mv", "dot")
def mm(ctx: Context, a: Array, b: Array) -> Array:
    if a.ndim == 3:
        return batched(ctx, "bik,bkj->bij", row_major(ctx, a), b)
    y = product(row_major(ctx, a), b)
    if ctx.platform == "cpu" and 1 in (y.ndim, *y.shape) and max(a.size, b.size) >= _LARGE and is_float(y.dtype):
        # XLA:CPU fuses a matrix-vector product with a sum that follows, or else with a transpose of the matrix. This
        # rules out the first, since copying the matrix takes five times as long as the product.
        return jnp.where(jnp.isnan(y), jnp.nan, y)
    return y


@lowering("linear")
def linear_layer(ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
    rows = _rows(x)
    if ctx.platform == "cpu" and len(rows) <= _FEW_ROWS and weight.size >= _LARGE and weight.dtype == jnp.float32:
        # The left operand is read where it lies.
        y = row_major(ctx, contract("oi,ri->or", weight, rows)).T
    else:
        y = mm(ctx, rows, weight.T)
    return (y if bias is None else y + widen(bias)).reshape(ctx.out.shape)


@lowering("linear_backward", traced_shapes=True)
def linear_backward(ctx: Context, x: Array, grad: Array, weight: Array, wanted: list[bool]) -> tuple[Array | None, ...]:
    inputs = _rows(x)

    def gradients(rows: Array) -> list[Array | None]:
        results = mm(ctx, rows, weight), _weight_gradient(ctx, rows, inputs), widen(rows).sum(0)
        return [cast(result, x.dtype) if is_wanted else None for result, is_wanted in zip(results, wanted)]

    grad_x, *others = unfused(ctx, gradients, _rows(grad), max(grad.size, weight.size))
    return None if grad_x is None else grad_x.reshape(x.shape), *others


def _weight_gradient(ctx: Context, grad: Array, x: Array) -> Array:
    """`grad.T @ x`. XLA:CPU copies a transposed left operand, so this transposes `x` and the result if that is less."""
    if ctx.platform == "cpu" and x.size + grad.shape[1] * x.shape[1] < grad.size:
        return row_major(ctx, mm(ctx, x.T, grad)).T
    return mm(ctx, grad.T, x)


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@lowering("_int_mm")
def int_mm(ctx: Context, a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=ctx.out.dtype)


@lowering("vdot")
def vdot(ctx: Context, a: Array, b: Array) -> Array:
    return product(a.conj(), b)


@lowering("addmm", "baddbmm", "addmv", specialized=_FACTORS)
def addmm(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> Array:
    return _blend(x, mm(ctx, a, b), beta, alpha)


@lowering("_addmm_activation", specialized=_FACTORS)
def addmm_activation(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array, use_gelu: bool) -> Array:
    y = addmm(ctx, x, a, b, beta, alpha)
    return jax.nn.gelu(y, approximate=False) if use_gelu else relu(y)


@lowering("addbmm", specialized=_FACTORS)
def addbmm(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> Array:
    return _blend(x, contract("bik,bkj->ij", a, b), beta, alpha)


@lowering("addr", specialized=_FACTORS)
def addr(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> Array:
    dtype = opmath(ctx.out.dtype)
    return _blend(x, jnp.outer(cast(a, dtype), cast(b, dtype)), beta, alpha)


@lowering("_trilinear")
def trilinear(
    ctx: Context,
    x1: Array,
    x2: Array,
    x3: Array,
    expand1: list[int],
    expand2: list[int],
    expand3: list[int],
    sumdim: list[int],
    unroll_dim: int,
) -> Array:
    rank = x1.ndim + len(expand1)

    def other_than(dims: list[int]) -> list[int]:
        return sorted(set(range(rank)) - {dim % rank for dim in dims})

    operands = (x1, other_than(expand1), x2, other_than(expand2), x3, other_than(expand3))
    kept = [dim for dim in other_than(sumdim) if any(dim in dims for dims in operands[1::2])]
    return jnp.einsum(*operands, kept, preferred_element_type=opmath(x1.dtype)).reshape(ctx.out.shape)
