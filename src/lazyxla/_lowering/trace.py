"""Turns a recorded op into a JAX function, once for each op."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.extend.core import Jaxpr

from lazyxla import _jax_private
from lazyxla._ir.nested import flatten, map_to_lists, map_to_tuples
from lazyxla._ir.op import DefaultFloat, Op, Result, Spec, fill_template, input_specs, intern
from lazyxla._ir.padding import Padding
from lazyxla._lowering import platforms, rounding
from lazyxla._lowering.algorithms.bitstream import seed_for
from lazyxla._lowering.axes import assume_shape
from lazyxla._lowering.context import Check, Context
from lazyxla._lowering.dtypes import TO_NUMPY, TO_TORCH, cast
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.padding.call import lower_padded
from lazyxla._lowering.registry import LOWERINGS


@contextlib.contextmanager
def jax_scope(options: CompileOptions) -> Iterator[None]:
    """JAX as the lowerings expect it, whatever the user's own JAX code has configured."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        _jax_private.embedding_constants(),
        jax.default_matmul_precision(None if options.platform == "cpu" else options.precision.products),
    ):
        yield


def abstract(spec: Spec) -> jax.ShapeDtypeStruct:
    """The type as JAX spells it."""
    return jax.ShapeDtypeStruct(spec.shape, TO_NUMPY[spec.dtype])


class LoweredOp:
    """A lowering with its constant arguments bound, as a jitted function of the op's inputs.

    JAX keeps the trace of that function, so a program with the op in a hundred layers runs the lowering once.
    """

    def __init__(self, name: str, args: tuple[object, ...], outs: tuple[Result, ...], options: CompileOptions) -> None:
        self.name, self.args, self.wanted, self.options = name, args, outs, options
        self._padding = args[-1] if args and isinstance(args[-1], Padding) else None
        self._template, self._default_float = self._padding.args if self._padding else args, torch.float32
        if self._template and isinstance(last := self._template[-1], DefaultFloat):
            self._template, self._default_float = self._template[:-1], last.dtype
        self.checks: list[Check] = []
        #: The results that the lowering gives, laid out as in `Op.outs`.
        self.outs = outs
        #: For each result, whether `rounding.settle` must stand between it and the next op.
        self.is_open: list[bool] = []

        def op(inputs: list[Array], stop: Array | None) -> tuple[list[Array], list[Array]]:
            return self._apply(inputs, stop)

        op.__name__ = name.partition("::")[2].replace(".", "_")
        #: Takes the inputs and `Context.stop`. Gives the results, and the report of each check.
        self.call_unsettled = jax.jit(op)

    def call(self, *inputs: Array) -> tuple[list[Array], list[Array]]:
        """The results, ready for another op to read, and the report of each check. Call `trace` first."""
        results, reports = self.call_unsettled(list(inputs), None)
        settled = zip(results, self.is_open[: len(results)], strict=True)
        return [rounding.settle(x) if is_open else x for x, is_open in settled], reports

    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(abstract, input_specs(self.args)))

    def trace(self) -> Jaxpr:
        """Runs the lowering on abstract values, to fill in `outs`, `checks` and `is_open`. Raises `Unsupported`."""
        with jax_scope(self.options):
            program = self._trace_in_scope()
        platforms.check_program(self.options.platform, program)
        return program

    def _trace_in_scope(self) -> Jaxpr:
        program: Jaxpr = self.call_unsettled.trace(self.inputs(), None).jaxpr.jaxpr
        self.is_open = rounding.open_results(program, self.options.platform)
        return program

    def _apply(self, inputs: Sequence[Array], stop: Array | None) -> tuple[list[Array], list[Array]]:
        lowering = LOWERINGS[self.name]
        platforms.check_types(self.options.platform, [*inputs, *map(abstract, flatten(self.wanted))])
        inputs = [_jax_private.weaken(x) if spec.weak else x for x, spec in zip(inputs, input_specs(self.args))]
        template = map_to_tuples(lambda arg: TO_NUMPY[arg] if isinstance(arg, torch.dtype) else arg, self._template)
        outs = tuple(map_to_lists(abstract, self.wanted))
        context = Context(self.name, self.options, outs, default_float=TO_NUMPY[self._default_float], stop=stop)
        if self._padding:
            results = lower_padded(context, template, self._padding.outs, inputs)
        else:
            remaining = iter(inputs)
            args = fill_template(template, next_input=lambda _: next(remaining), like=abstract, constant=jnp.asarray)
            if lowering.random:
                context.seed = seed_for(context.platform, args.pop())
            results = lowering.function(context, *args)
        if self._padding or not lowering.traced_shapes:
            results = _conform(context, _as_entries(results, len(self.wanted)), self.wanted)
        elif not isinstance(results, tuple):
            results = (results,)
        self.outs = map_to_tuples(lambda x: Spec(x.shape, TO_TORCH[x.dtype]), results)
        self.checks = [check for check, _ in context.checks]
        return [cast(x, x.dtype) for x in flatten(results)], [value for _, value in context.checks]


def _as_entries(results: object, count: int) -> Sequence[object]:
    """What a lowering returned, with an entry for each of the op's `count` results."""
    if count == 0:
        return ()
    if isinstance(results, tuple):
        return results
    return results if count > 1 and isinstance(results, list) else (results,)


def _conform(ctx: Context, results: Any, wanted: Result) -> object:
    """The results, cast and broadcast to the types that PyTorch gives."""
    if results is None or wanted is None:
        return None
    if isinstance(wanted, Spec):
        dtype = TO_NUMPY[wanted.dtype]
        if wanted.nbytes == 0:
            return jnp.zeros(wanted.shape, dtype)
        return jnp.broadcast_to(assume_shape(ctx, cast(results, dtype), wanted.shape), wanted.shape)
    return tuple(_conform(ctx, result, entry) for result, entry in zip(results, wanted, strict=True))


_lowered: weakref.WeakKeyDictionary[Op, LoweredOp] = weakref.WeakKeyDictionary()


def traced_op(name: str, args: tuple[object, ...], outs: tuple[Result, ...], options: CompileOptions) -> Op:
    """The op for a call that its lowering accepts. Raises what the lowering raises.

    The op's results are those that the lowering gave, which may leave out some of `outs`.
    """
    function = _lowered.get(intern(name, args, outs))
    if function is None:
        function = LoweredOp(name, args, outs, options._replace(xla_flags=()))
        function.trace()
    op = intern(name, args, function.outs)
    _lowered.setdefault(op, function)
    return op


def lowered(op: Op, options: CompileOptions) -> LoweredOp:
    """The traced function of an op. Call it under `jax_scope`."""
    options = options._replace(xla_flags=())  # They matter only to the compiler.
    function = _lowered.get(op)
    if function is None or function.options != options:
        function = LoweredOp(op.name, op.args, op.outs, options)
        function._trace_in_scope()
        _lowered[op] = function
    return function
