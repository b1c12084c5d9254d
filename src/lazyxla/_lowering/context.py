"""What a lowering knows beside its arguments."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.options import CompileOptions


class Check(NamedTuple):
    """The error to raise if a check fails, and how to word it from the `width` numbers that the program reports."""

    error: type[Exception]
    describe: Callable[[Sequence[float]], str]
    width: int


@dataclass
class Context:
    """The first argument of every lowering: the types that it must give, and where it reports bad values."""

    name: str
    options: CompileOptions
    #: The shape and dtype of each result, laid out as the lowering returns them.
    outs: tuple[Any, ...]
    #: For a random op, a uint64 scalar that differs with every draw. Nearby seeds must give unrelated numbers.
    seed: Any = None
    checks: list[tuple[Check, Array]] = field(default_factory=list)
    #: PyTorch's default dtype when the op was recorded.
    default_float: DTypeLike = jnp.float32
    #: Whether a check that this op depends on has failed, for the lowerings that ask to know. None if none can.
    stop: Array | None = None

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

    def check(self, bad: ArrayLike, values: ArrayLike, error: type[Exception], message: str) -> None:
        """Raises `error` at a later host read if `bad` holds anywhere, with one of those `values` as `{value}`.

        The program runs on regardless, so the lowering must stay in bounds by itself.
        """
        bad, values = jnp.broadcast_arrays(bad, values)
        if bad.size == 0:
            return
        worst = jnp.max(jnp.where(bad, values.astype(jnp.float64), -jnp.inf))
        integral = not jnp.issubdtype(values.dtype, jnp.floating)

        def describe(found: Sequence[float]) -> str:
            return message.replace("{value}", str(int(found[0])) if integral else f"{found[0]:g}")

        if self.options.checks_values:
            self.fail_if(bad.any(), [worst], error, describe)

    def fail_if(
        self, failed: Array, values: Sequence[Array], error: type[Exception], describe: Callable[[Sequence[float]], str]
    ) -> None:
        """A check that no setting turns off. `describe` gets the elements of `values`."""
        report = jnp.concatenate([jnp.ravel(x).astype(jnp.float64) for x in (failed, *values)])
        self.checks.append((Check(error, describe, len(report) - 1), report))


def any_failed(reports: Sequence[Array], stop: Array | None = None) -> Array:
    """Whether `stop` holds, or any of these reports of checks says that it failed."""
    return functools.reduce(
        operator.or_, (report[0] != 0 for report in reports), jnp.asarray(False) if stop is None else stop
    )
