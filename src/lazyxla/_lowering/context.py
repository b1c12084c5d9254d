"""What a lowering knows beside its arguments."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.options import CompileOptions

#: A check of this many values takes microseconds, even in a loop that is not vectorized.
_MOST_FOR_ONE_LOOP = 1 << 13
_INT32 = np.iinfo(np.int32)


class Check(NamedTuple):
    """The error to raise if a check fails, and how to word it from the `width` numbers that the program reports."""

    error: type[Exception]
    describe: Callable[[Sequence[float]], str]
    width: int


@dataclass(frozen=True)
class Counted:
    """The elements of an array that a sum or a mean takes in: all of them, unless the array is padded."""

    #: How many go into each result.
    count: int | Array
    #: In the array's shape.
    is_real: Array | None = None

    def arranged(self, as_the_array: Callable[[Array], Array]) -> "Counted":
        """For the array after a reshape or a transpose."""
        return self if self.is_real is None else Counted(self.count, as_the_array(self.is_real))

    def sum(self, x: Array, axes: int | Sequence[int], keepdims: bool = False) -> Array:
        return (x if self.is_real is None else jnp.where(self.is_real, x, 0)).sum(axes, keepdims=keepdims)

    def mean(self, x: Array, axes: int | Sequence[int], keepdims: bool = False) -> Array:
        return self.sum(x, axes, keepdims) / jnp.asarray(self.count, x.real.dtype)


class PaddedIndex(NamedTuple):
    """What `checked_index` must know of a padded tensor of indices, or of indices into a padded dimension."""

    #: The real size of the dimension.
    size: int | Array
    #: Which indices are real, in their shape.
    is_real: Array
    #: What the others become: 0 for a read, and a place past the end for a write.
    fill: int


@dataclass
class Context:
    """The first argument of every lowering: the types that it must give, and where it reports bad values."""

    name: str
    options: CompileOptions
    #: The shape and dtype of each result, laid out as the lowering returns them.
    outs: tuple[Any, ...]
    #: For a random op, the `bitstream.Seed` of its draw.
    seed: Any = None
    checks: list[tuple[Check, Array]] = field(default_factory=list)
    #: PyTorch's default dtype when the op was recorded.
    default_float: DTypeLike = jnp.float32
    #: Whether a check that this op depends on has failed, for the lowerings that ask to know. None if none can.
    stop: Array | None = None
    #: For a padded op that averages its first operand, which of that operand's elements are real.
    counted: Counted | None = None
    #: For a padded op that takes indices, an entry for each that it checks, in the order of the checks.
    padded_indices: Iterator[PaddedIndex] | None = None

    @property
    def platform(self) -> str:
        """One of "cpu", "cuda" and "tpu", for a form that suits one platform only."""
        return self.options.platform

    @property
    def out(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the first result."""
        first: jax.ShapeDtypeStruct = self.outs[0]
        return first

    def with_outs(self, *outs: object) -> "Context":
        """The context for calling another lowering as a part of this one."""
        return replace(self, outs=outs)

    def has_failed(self) -> Array:
        """Whether `stop` holds, or one of this op's checks so far has failed."""
        return any_failed([report for _, report in self.checks], self.stop)

    def check(
        self, bad: ArrayLike, values: ArrayLike, error: type[Exception], message: str, size: int | Array = 0
    ) -> None:
        """Raises `error` at a later host read if `bad` holds anywhere, with one of those `values` as `{value}`.

        `size`, which a padded op knows only when it runs, takes the place of `{size}`. The program runs on regardless,
        so the lowering must stay in bounds by itself.
        """
        bad, values = jnp.broadcast_arrays(bad, values)
        if bad.size == 0:
            return
        integral, is_narrow = not jnp.issubdtype(values.dtype, jnp.floating), self.platform == "tpu"
        if not is_narrow or values.dtype == jnp.float64:
            failed, worst = self._worst_of(bad, jnp.where(bad, values.astype(jnp.float64), -jnp.inf))
        elif integral:
            failed, worst = self._worst_of(bad, jnp.where(bad, saturated(values), _INT32.min))
        else:
            failed, worst = self._worst_of(bad, jnp.where(bad, values.astype(jnp.float32), -jnp.inf))
        reported, known_size = ([worst, size], "") if isinstance(size, Array) else ([worst], str(size))

        def describe(found: Sequence[float]) -> str:
            text = message.replace("{size}", str(int(found[1])) if found[1:] else known_size)
            if not integral:
                return text.replace("{value}", f"{found[0]:g}")
            is_saturated = is_narrow and found[0] in (_INT32.min, _INT32.max)
            return text.replace("{value}", f"{int(found[0])}{' or beyond' if is_saturated else ''}")

        if self.options.checks_values:
            self.fail_if(failed, reported, error, describe)

    def _worst_of(self, bad: Array, values: Array) -> tuple[Array, Array]:
        """Whether `bad` holds anywhere, and the largest of `values`."""
        if self.platform != "cpu" or not isinstance(bad.size, int) or bad.size > _MOST_FOR_ONE_LOOP:
            return bad.any(), values.max()
        # XLA:CPU compiles three kernels for each plain reduction, but one for a reduction of a pair.
        start = np.False_, np.float64(-np.inf)
        failed, worst = lax.reduce((bad, values), start, _larger_of_each, range(bad.ndim))
        return failed, worst

    def fail_if(
        self, failed: Array, values: Sequence[Array], error: type[Exception], describe: Callable[[Sequence[float]], str]
    ) -> None:
        """A check that no setting turns off. `describe` gets the elements of `values`."""
        report = jnp.concatenate([jnp.ravel(x).astype(jnp.float64) for x in (failed, *values)])
        self.checks.append((Check(error, describe, len(report) - 1), report))


def saturated(x: Array) -> Array:
    """Integers as int32. One that does not fit becomes the nearest that does, which is still out of range."""
    narrow = x.astype(jnp.int32)
    if np.can_cast(x.dtype, np.int32):
        return narrow
    narrow = jnp.where(x > _INT32.max, _INT32.max, narrow)
    return narrow if x.dtype.kind == "u" else jnp.where(x < _INT32.min, _INT32.min, narrow)


def _larger_of_each(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
    return a[0] | b[0], lax.max(a[1], b[1])


def any_failed(reports: Sequence[Array], stop: Array | None = None) -> Array:
    """Whether `stop` holds, or any of these reports of checks says that it failed."""
    return functools.reduce(
        operator.or_, (report[0] != 0 for report in reports), jnp.asarray(False) if stop is None else stop
    )
