"""Turns a recorded op into a JAX function, once for each op."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.extend.core import Jaxpr

from lazyxla import _jax_private
from lazyxla._ir.node import Constant, DefaultFloat, Like, Op, Spec, flatten, map_entries
from lazyxla._lowering import platforms, rounding
from lazyxla._lowering.axes import assume_shape
from lazyxla._lowering.context import DEFAULT_OPTIONS, Check, Context, Options
from lazyxla._lowering.dtypes import TO_NUMPY, TO_TORCH, cast
from lazyxla._lowering.registry import OP_RULES

#: Accelerators multiply float32 in fewer bits unless told otherwise.
matmul_precision = "highest"


@contextlib.contextmanager
def jax_scope(platform: str) -> Iterator[None]:
    """JAX as the lowerings expect it, whatever the user's own JAX code has configured."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        _jax_private.embedding_constants(),
        jax.default_matmul_precision(None if platform == "cpu" else matmul_precision),
    ):
        yield


def abstract(spec: Spec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, TO_NUMPY[spec.dtype])


class Lowered:
    """A lowering with its constant arguments bound."""

    def __init__(
        self, name: str, args: tuple[Any, ...], outs: tuple[Any, ...], platform: str, options: Options = DEFAULT_OPTIONS
    ) -> None:
        self.name, self.wanted, self.platform, self.options = name, outs, platform, options
        self.args, self._default_float = args, torch.float32
        if args and isinstance(args[-1], DefaultFloat):
            self.args, self._default_float = args[:-1], args[-1].dtype
        self.checks: list[Check] = []
        #: The results that the lowering gives, laid out as in `Op.outs`.
        self.outs = outs
        #: For each result, whether `rounding.settle` must stand between it and the next op.
        self.is_open: list[bool] = []
        self._is_traced = False

        def op(inputs: list[Array], stop: Array | None) -> tuple[list[Array], list[Array]]:
            return self._apply(inputs, stop)

        op.__name__ = name.partition("::")[2].replace(".", "_")
        #: Takes the inputs and `Context.stop`. Gives the results, and the report of each check.
        self.call_unsettled = jax.jit(op)

    def call(self, *inputs: Array) -> tuple[list[Array], list[Array]]:
        """The results, ready for another op to read, and the report of each check."""
        is_open = self.examined().is_open
        results, reports = self.call_unsettled(list(inputs), None)
        return [rounding.settle(x) if needs_it else x for x, needs_it in zip(results, is_open)], reports

    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return [abstract(arg) for arg in flatten(self.args) if isinstance(arg, Spec)]

    def trace(self) -> Jaxpr:
        """Runs the lowering on abstract values, which fills in `outs`, `checks` and `is_open`."""
        with jax_scope(self.platform):
            program = self._trace()
        platforms.check_program(self.platform, program)
        return program

    def examined(self) -> "Lowered":
        """Itself, traced if it has not been."""
        if not self._is_traced:
            self._trace()
        return self

    def _trace(self) -> Jaxpr:
        program = self.call_unsettled.trace(self.inputs(), None).jaxpr.jaxpr
        self.is_open, self._is_traced = rounding.open_results(program), True
        return program

    def _apply(self, inputs: Sequence[Array], stop: Array | None) -> tuple[list[Array], list[Array]]:
        lowering = OP_RULES[self.name]
        platforms.check_types(self.platform, [*inputs, *map(abstract, flatten(self.wanted))])
        remaining = iter(inputs)

        def fill(arg: Any) -> Any:
            if isinstance(arg, Spec):
                return _jax_private.weaken(next(remaining)) if arg.weak else next(remaining)
            if isinstance(arg, Constant):
                return jnp.asarray(arg.value)
            if isinstance(arg, Like):
                return abstract(arg.spec)
            return TO_NUMPY[arg] if isinstance(arg, torch.dtype) else arg

        args = _as_lists(map_entries(fill, self.args))
        outs, default_float = tuple(_as_lists(map_entries(abstract, self.wanted))), TO_NUMPY[self._default_float]
        context = Context(self.name, self.platform, outs, options=self.options, default_float=default_float, stop=stop)
        if lowering.random:
            context.seed = cast(args.pop(), jnp.uint64)
        results = lowering.function(context, *args)
        if not lowering.traced_shapes:
            results = _conform(context, _entries(results, len(self.wanted)), self.wanted)
        elif not isinstance(results, tuple):
            results = (results,)
        self.outs = map_entries(lambda x: Spec(x.shape, TO_TORCH[x.dtype]), results)
        self.checks = [check for check, _ in context.checks]
        return [cast(x, x.dtype) for x in flatten(results)], [value for _, value in context.checks]


def _as_lists(entries: Sequence[Any]) -> list[Any]:
    return [_as_lists(entry) if type(entry) is tuple else entry for entry in entries]


def _entries(results: Any, count: int) -> Sequence[Any]:
    if count == 0:
        return ()
    return results if isinstance(results, tuple) or (count > 1 and isinstance(results, list)) else (results,)


def _conform(ctx: Context, results: Any, wanted: Any) -> Any:
    if results is None or wanted is None:
        return None
    if isinstance(wanted, Spec):
        dtype = TO_NUMPY[wanted.dtype]
        if wanted.nbytes == 0:
            return jnp.zeros(wanted.shape, dtype)
        return jnp.broadcast_to(assume_shape(ctx, cast(results, dtype), wanted.shape), wanted.shape)
    return tuple(_conform(ctx, result, entry) for result, entry in zip(results, wanted, strict=True))


def lowered(op: Op, platform: str, options: Options) -> Lowered:
    if op.lowered is None or op.lowered.options != options:
        op.lowered = Lowered(op.name, op.args, op.outs, platform, options)
    return op.lowered.examined()
