"""Matrix and vector products."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.products import (
    keep_transpose,
    precision_for,
    product,
    threaded_einsum,
    transposed,
    wide_einsum,
    wide_matmul,
    writes_narrow,
)
from lazyxla._lowering.axes import Ints, as_rows
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_float, opmath, widen
from lazyxla._lowering.fusion import unfused
from lazyxla._lowering.ops.activations import relu
from lazyxla._lowering.registry import lowering

_FACTORS = ("beta", "alpha")

#: Up to this many rows, copying the right operand into YNNPACK's layout is a large part of a product.
_FEW_ROWS = 64
#: From this many elements, a copy of a matrix is worth avoiding.
_LARGE = 1 << 16


def _scaled_sum(x: Array, update: Array, beta: Array, alpha: Array) -> Array:
    """`beta * x + alpha * update`. A zero `beta` ignores `x`, even where it is NaN."""
    x, beta, alpha = (cast(operand, update.dtype) for operand in (x, beta, alpha))
    return jnp.where(beta == 0, jnp.zeros_like(x), beta * x) + alpha * update


@lowering("mm", "bmm", "mv", "dot")
def mm(ctx: Context, a: Array, b: Array) -> Array:
    if writes_narrow(ctx, a.dtype):
        return jnp.matmul(a, b, precision=precision_for(a.dtype))
    return _wide_mm(ctx, a, b)


def _wide_mm(ctx: Context, a: Array, b: Array) -> Array:
    if ctx.platform != "cpu" and b.ndim > 1 and b.shape[-2] == 1 and a.dtype == jnp.float32:
        return a * b  # An outer product, as of rotary angles, would gain nothing for the bits that it lost.
    if a.ndim == 3:
        return threaded_einsum(ctx, "bik,bkj->bij", a, b)
    y = product(ctx, "ik,kj->ij", a, b) if b.ndim == 2 else wide_matmul(keep_transpose(ctx, a), b)
    if ctx.platform == "cpu" and 1 in (y.ndim, *y.shape) and max(a.size, b.size) >= _LARGE and is_float(y.dtype):
        # XLA:CPU fuses a matrix-vector product either with a sum that follows or with a transpose of the matrix. The
        # select rules out the sum, because an unfused transpose copies the matrix, which is slower than the product.
        return jnp.where(jnp.isnan(y), jnp.nan, y)
    return y


@lowering("linear")
def linear_layer(ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
    if _keeps_dimensions_apart(ctx, x):
        y = product(ctx, "...i,oi->...o", x, weight)
    else:
        y = _linear_on_cpu(ctx, as_rows(x), weight) if ctx.platform == "cpu" else mm(ctx, as_rows(x), weight.T)
    return (y if bias is None else y + cast(bias, y.dtype)).reshape(ctx.out.shape)


def _keeps_dimensions_apart(ctx: Context, x: Array) -> bool:
    """To merge a batch with a sequence that is divided among the devices, XLA would have to gather the sequence."""
    return ctx.options.is_partitioned and x.ndim > 2


def _linear_on_cpu(ctx: Context, rows: Array, weight: Array) -> Array:
    """`rows @ weight.T`. For a few rows the weight goes on the left, because YNNPACK copies only the right operand."""
    if len(rows) == 1 and weight.dtype == jnp.bfloat16 and weight.size >= _LARGE:
        # XLA:CPU's own matrix-vector product would first widen the whole matrix.
        return product(ctx, "oi,ri->or", weight, lax.optimization_barrier(jnp.concatenate([rows, rows])))[:, 0]
    if len(rows) == 1:
        return mm(ctx, weight, rows[0])
    if len(rows) <= _FEW_ROWS and weight.size >= _LARGE and weight.dtype == jnp.float32:
        return keep_transpose(ctx, wide_einsum("oi,ri->or", weight, rows)).T
    return product(ctx, "ri,oi->ro", rows, weight)


@lowering("linear_backward", traced_shapes=True)
def linear_backward(ctx: Context, x: Array, grad: Array, weight: Array, wanted: list[bool]) -> tuple[Array | None, ...]:
    if _keeps_dimensions_apart(ctx, x):
        sums = product(ctx, "...o,oi->...i", grad, weight), product(ctx, "...o,...i->oi", grad, x)
        apart = *sums, widen(grad).sum(range(x.ndim - 1))
        return tuple(cast(result, x.dtype) if is_wanted else None for result, is_wanted in zip(apart, wanted))
    inputs = as_rows(x)

    def gradients(rows: Array) -> list[Array | None]:
        results = mm(ctx, rows, weight), _weight_gradient(ctx, rows, inputs), widen(rows).sum(0)
        return [cast(result, x.dtype) if is_wanted else None for result, is_wanted in zip(results, wanted)]

    grad_x, *others = unfused(ctx, gradients, as_rows(grad), max(grad.size, weight.size))
    return None if grad_x is None else grad_x.reshape(x.shape), *others


def _weight_gradient(ctx: Context, grad: Array, x: Array) -> Array:
    """`grad.T @ x`. XLA:CPU copies a transposed left operand, so this transposes `x` and the result if that is less."""
    if ctx.platform == "cpu" and x.size + grad.shape[1] * x.shape[1] < grad.size:
        return transposed(ctx, cast(mm(ctx, x.T, grad), x.dtype))
    return mm(ctx, grad.T, x)


@lowering("_int_mm")
def int_mm(ctx: Context, a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=ctx.out.dtype)


@lowering("vdot")
def vdot(ctx: Context, a: Array, b: Array) -> Array:
    return wide_matmul(a.conj(), b)


@lowering("addmm", "baddbmm", "addmv", specialized=_FACTORS)
def addmm(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> Array:
    # Only a layer's bias may follow a narrow product. A whole matrix can cancel most of it, as in Muon's iteration,
    # and in float16 it could overflow before `alpha` scales it.
    multiply = mm if a.dtype == jnp.bfloat16 and x.ndim == 1 and b.ndim == 2 else _wide_mm
    return _scaled_sum(x, widen(multiply(ctx, a, b)), beta, alpha)


@lowering("_addmm_activation", specialized=_FACTORS)
def addmm_activation(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array, use_gelu: bool) -> Array:
    y = addmm(ctx, x, a, b, beta, alpha)
    return jax.nn.gelu(y, approximate=False) if use_gelu else relu(y)


@lowering("addbmm", specialized=_FACTORS)
def addbmm(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> Array:
    return _scaled_sum(x, wide_einsum("bik,bkj->ij", a, b), beta, alpha)


@lowering("addr", specialized=_FACTORS)
def addr(ctx: Context, x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> Array:
    dtype = opmath(ctx.out.dtype)
    return _scaled_sum(x, jnp.outer(cast(a, dtype), cast(b, dtype)), beta, alpha)


@lowering("_trilinear")
def trilinear(
    ctx: Context, x1: Array, x2: Array, x3: Array, expand1: Ints, expand2: Ints, expand3: Ints, sumdim: Ints, *_: object
) -> Array:
    rank = x1.ndim + len(expand1)

    def other_than(dims: Ints) -> list[int]:
        return sorted(set(range(rank)) - {dim % rank for dim in dims})

    operands = (x1, other_than(expand1), x2, other_than(expand2), x3, other_than(expand3))
    kept = [dim for dim in other_than(sumdim) if any(dim in dims for dims in operands[1::2])]
    return jnp.einsum(*operands, kept, preferred_element_type=opmath(x1.dtype)).reshape(ctx.out.shape)
