"""Random ops that take a fixed number of draws for each element."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.algorithms import bitstream
from lazyxla._lowering.algorithms.bitstream import Seed
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, is_float, is_inexact, opmath, widen
from lazyxla._lowering.elementwise import pointwise, rounded_to, to_opmath
from lazyxla._lowering.ops.activations import leaky_relu
from lazyxla._lowering.registry import Unsupported, lowering

draws = partial(lowering, random=True)
#: For an op that takes only the shape and dtype of `self`.
draws_like = partial(lowering, random=True, like=("self",))


def draw_by_parts(ctx: Context, draw: Callable[[Seed, tuple[int, ...], DTypeLike], Array]) -> Array:
    """`draw(seed, shape, dtype)` for the result. A complex result has a draw for each of its two parts."""
    if not is_complex(ctx.out.dtype):
        return draw(ctx.seed, ctx.out.shape, ctx.out.dtype)
    return lax.complex(*draw(ctx.seed, (2, *ctx.out.shape), jnp.finfo(ctx.out.dtype).dtype))


def dtype_to_draw_in(dtype: DTypeLike) -> DTypeLike:
    """The float dtype in which to draw on the way to a result of `dtype`."""
    return jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32


# Continuous


@draws("rand", "rand.generator")
@draws_like("rand_like", "rand_like.generator")
def rand(ctx: Context, *options: object) -> Array:
    return draw_by_parts(ctx, bitstream.uniform)


@draws_like("uniform_", checked=("from", "to"))
def uniform(ctx: Context, like: ShapeDtypeStruct, low: Array, high: Array, generator: None) -> Array:
    def draw(seed: Seed, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        start, stop = rounded_to(low, dtype), rounded_to(high, dtype)
        values = rounded_to(start + (stop - start) * bitstream.uniform(seed, shape, opmath(dtype)), dtype)
        return jnp.where(values >= stop, start, values)

    return draw_by_parts(ctx, draw)


@draws("randn", "randn.generator")
@draws_like("randn_like", "randn_like.generator")
def randn(ctx: Context, *options: object) -> Array:
    values = draw_by_parts(ctx, bitstream.normal)
    return values * math.sqrt(0.5) if is_complex(values.dtype) else values


@draws("normal.Tensor_float", "normal.float_float", checked=("std",))
def normal(ctx: Context, mean: Array, std: Array, *options: object) -> Array:
    return to_opmath(mean, ctx.out.dtype) + to_opmath(std, ctx.out.dtype) * randn(ctx)


@draws("normal.Tensor_Tensor", "normal.float_Tensor")
def normal_with_spreads(ctx: Context, mean: Array, std: Array, generator: None) -> Array:
    ctx.check(~(std >= 0), std, RuntimeError, "normal expects all elements of std >= 0.0, but found {value}")
    return normal(ctx, mean, std)


@draws_like("normal_", checked=("std",))
def normal_in_place(ctx: Context, like: ShapeDtypeStruct, mean: Array, std: Array, generator: None) -> Array:
    return normal(ctx, mean * (1 + 1j) if is_complex(like.dtype) else mean, std)


@draws_like("log_normal_", checked=("std",))
def log_normal(ctx: Context, like: ShapeDtypeStruct, mean: Array, std: Array, generator: None) -> Array:
    return jnp.exp(normal(ctx, mean, std))


@draws_like("exponential_", checked=("lambd",))
def exponential(ctx: Context, like: ShapeDtypeStruct, rate: Array, generator: None) -> Array:
    return draw_by_parts(ctx, bitstream.exponential) / to_opmath(rate, like.dtype)


@draws_like("cauchy_", checked=("sigma",))
def cauchy(ctx: Context, like: ShapeDtypeStruct, median: Array, sigma: Array, generator: None) -> Array:
    standard = jnp.tan(math.pi * (draw_by_parts(ctx, bitstream.open_uniform) - 0.5))
    return to_opmath(median, like.dtype) + to_opmath(sigma, like.dtype) * standard


# Integers


def integers(ctx: Context, low: ArrayLike, high: ArrayLike) -> Array:
    """Uniform in [low, high), where `high` may have wrapped around."""
    low, high = cast(low, jnp.int64), cast(high, jnp.int64)
    span = cast(high - low, jnp.uint64)
    # XLA defines a remainder by zero as the dividend, which is right for a span of 2 ** 64.
    return low + cast(lax.rem(bitstream.bits(ctx.seed, ctx.out.shape), span), jnp.int64)


def end_of_whole_numbers(dtype: DTypeLike) -> Array:
    """One more than the largest integer up to which `dtype` has no gaps."""
    if is_float(dtype):
        return jnp.asarray(2 ** (jnp.finfo(dtype).nmant + 1) + 1)
    if dtype == jnp.uint64:
        raise Unsupported
    return jnp.asarray(1 if dtype == jnp.bool_ else jnp.iinfo(dtype).max) + 1


@draws("randint", "randint.generator", checked=("high",))
def randint(ctx: Context, high: Array, *options: object) -> Array:
    return integers(ctx, 0, high)


@draws("randint.low", "randint.low_generator", checked=("low", "high"))
def randint_between(ctx: Context, low: Array, high: Array, *options: object) -> Array:
    return integers(ctx, low, high)


@draws_like("randint_like", "randint_like.generator", checked=("high",))
@draws_like("random_.to", checked=("to",))
def randint_like(ctx: Context, like: ShapeDtypeStruct, high: Array, *options: object) -> Array:
    return integers(ctx, 0, high)


@draws_like("randint_like.low_dtype", "randint_like.low_generator_dtype", checked=("low", "high"))
@draws_like("random_.from", checked=("from", "to"))
def randint_like_between(
    ctx: Context, like: ShapeDtypeStruct, low: Array, high: Array | None, *options: object
) -> Array:
    return integers(ctx, low, end_of_whole_numbers(ctx.out.dtype) if high is None else high)


@draws_like("random_")
def random(ctx: Context, like: ShapeDtypeStruct, generator: None) -> Array:
    return integers(ctx, 0, end_of_whole_numbers(like.dtype))


@draws("randperm", "randperm.generator")
def randperm(ctx: Context, count: int, *options: object) -> Array:
    return jnp.argsort(bitstream.bits(ctx.seed, (count,)), stable=False)


@draws_like("geometric_", checked=("p",))
def geometric(ctx: Context, like: ShapeDtypeStruct, p: Array, generator: None) -> Array:
    waits = bitstream.exponential(ctx.seed, like.shape, dtype_to_draw_in(like.dtype))
    return jnp.ceil(waits / cast(-jnp.log1p(-p), waits.dtype))


@draws("multinomial")
def multinomial(ctx: Context, weights: Array, count: int, replacement: bool, generator: None) -> Array:
    weights = widen(weights)
    message = "multinomial: probability tensor contains either `inf`, `nan` or element < 0, such as {value}"
    ctx.check(~((weights >= 0) & jnp.isfinite(weights)), weights, RuntimeError, message)
    ctx.check((weights == 0).all(-1), 0, RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")
    if count == 1 or not replacement:
        # A race between exponential clocks that run at the rates given.
        speeds = weights / bitstream.exponential(ctx.seed, weights.shape, weights.dtype)
        return jnp.argmax(speeds, -1, keepdims=True) if count == 1 else lax.top_k(speeds, count)[1]
    totals = jnp.cumsum(cast(weights, jnp.float64), -1)
    # Sums taken in parallel can rise by rounding alone, which would give a chance to a weight of zero.
    totals = lax.cummax(jnp.where(weights > 0, totals, 0), totals.ndim - 1)
    targets = bitstream.open_uniform(ctx.seed, ctx.out.shape, jnp.float64) * totals[..., -1:]
    return jnp.vectorize(jnp.searchsorted, signature="(n),(k)->(k)")(totals, targets)


# Masks


def coin_flips(ctx: Context, p: Array, dtype: DTypeLike) -> Array:
    return bitstream.uniform(ctx.seed, ctx.out.shape, dtype) < cast(p, dtype)


@draws("bernoulli")
def bernoulli(ctx: Context, p: Array, generator: None) -> Array:
    message = "bernoulli expects all probabilities to be in [0, 1], but found {value}"
    ctx.check(~((p >= 0) & (p <= 1)), p, RuntimeError, message)
    return coin_flips(ctx, p, dtype_to_draw_in(p.dtype))


@draws_like("bernoulli_.Tensor")
def bernoulli_from_tensor(ctx: Context, like: ShapeDtypeStruct, p: Array, generator: None) -> Array:
    return bernoulli(ctx, p, generator)


@draws_like("bernoulli_.float", "bernoulli.p", checked=("p",))
def bernoulli_from_number(ctx: Context, like: ShapeDtypeStruct, p: Array, generator: None) -> Array:
    return coin_flips(ctx, p, dtype_to_draw_in(like.dtype))


@pointwise("native_dropout_backward")
def masked_scale(x: Array, mask: Array, scale: Array) -> Array:
    # A product rather than a select, so that NaN survives as it does on the CPU.
    return x * mask * scale


@draws("native_dropout", checked=("p",))
def dropout(ctx: Context, x: Array, p: Array, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, jnp.bool_)
    if not is_inexact(x.dtype):
        raise Unsupported
    kept, x = coin_flips(ctx, 1 - p, jnp.float32), widen(x)
    return masked_scale(x, cast(kept, x.dtype), cast(jnp.where(p == 1, 0, 1 / (1 - p)), x.dtype)), kept


@draws("rrelu_with_noise", "rrelu_with_noise_", checked=("lower", "upper"))
def rrelu(
    ctx: Context, x: Array, noise: Array, lower: Array, upper: Array, training: bool, generator: None
) -> tuple[Array, Array | None]:
    x = widen(x)
    if not training:
        return leaky_relu(x, cast((lower + upper) / 2, x.dtype)), None
    slopes = cast(lower, x.dtype) + cast(upper - lower, x.dtype) * bitstream.uniform(ctx.seed, x.shape, x.dtype)
    slopes = jnp.where(x <= 0, slopes, 1)
    return x * slopes, slopes
