"""Matrix and vector products."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath, widen
from lazyxla._lowering.registry import lowering

_FACTORS = ("beta", "alpha")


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
    return product(row_major(ctx, a), b)


@lowering("linear")
def linear_layer(ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
    y = mm(ctx, _rows(x), weight.T)
    return (y if bias is None else y + widen(bias)).reshape(ctx.out.shape)


@lowering("linear_backward", traced_shapes=True)
def linear_backward(ctx: Context, x: Array, grad: Array, weight: Array, wanted: list[bool]) -> tuple[Array | None, ...]:
    rows = _rows(grad)
    results = mm(ctx, rows, weight).reshape(x.shape), mm(ctx, rows.T, _rows(x)), widen(rows).sum(0)
    return tuple(cast(result, x.dtype) if is_wanted else None for result, is_wanted in zip(results, wanted))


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
    return jax.nn.gelu(y, approximate=False) if use_gelu else jnp.maximum(y, 0)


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
