"""Runs an FX graph of ATen ops on JAX values, whose sizes may be symbolic."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx

from lazyxla import _settings, _torch_private
from lazyxla._backend.platform import expected as expected_platform
from lazyxla._engine.engine import engine
from lazyxla._export import lowerings, numbers
from lazyxla._export.dims import DataDependent, Dims
from lazyxla._export.lowerings import EXPORT_LOWERINGS, Rows
from lazyxla._frontend.plans import argument_template
from lazyxla._ir.nested import map_to_tuples
from lazyxla._ir.op import Like, Spec
from lazyxla._lowering import platforms, schemas
from lazyxla._lowering.context import Check, Context
from lazyxla._lowering.dtypes import TO_TORCH, cast, is_number
from lazyxla._lowering.evaluate import after_draws
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._lowering.trace import LoweredOp, abstract
from lazyxla._torch_private import Argument, OpOverload

#: They assert what tracing has already established.
_SETTLED = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range_for_size", "aten::sym_constrain_range")


class Refused(Exception):
    """An op cannot be exported as it is. Its decomposition, or a bound on the sizes, may still help."""

    def __init__(self, op: Any, cause: str) -> None:
        self.op = op
        super().__init__(f"{op.name() if hasattr(op, 'name') else op} cannot be exported: {cause}")


def lowering_name(op: OpOverload) -> str | None:
    """The op's own lowering, or that of the in-place random op that `torch.export` has made functional."""
    schema, name = _torch_private.schema(op), op.name()
    in_place = name.replace(schema.name, f"{schema.name.removesuffix('_functional')}_")
    if name not in LOWERINGS and in_place in LOWERINGS and LOWERINGS[in_place].random:
        name = in_place
    return name if name in LOWERINGS and not schema.is_mutable else None


class _State(NamedTuple):
    """What any op may change, and so must be carried into and out of each branch and loop."""

    status: Array
    seed: Array | None


class Interpreter:
    """Calls each op's lowering in turn, under JAX's tracing. A value is an array, a size, `Rows` or a constant."""

    def __init__(self, dims: Dims, platform: str, seed: Array | None) -> None:
        self._dims, self._options, self._seed = dims, options_for(platform), seed
        #: The error's type and message for each check. `status` is the number of the first that failed, or 0.
        self.checks: list[tuple[str, str]] = []
        self.status: Array = jnp.int32(0)

    def run(self, module: fx.GraphModule, inputs: Sequence[object]) -> list[Any]:
        """The graph's outputs. Raises `Refused`."""
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return [args[0]] if isinstance(args[0], Array) else list(args[0])
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op != "placeholder":
                try:
                    values[node] = self._call(node, args, kwargs, values)
                except Refused:
                    raise
                except Exception as error:
                    cause = str(error).partition("\n")[0]
                    raise Refused(node.target, f"{type(error).__name__}: {cause}") from error
        raise ValueError("The graph has no output")

    def _call(self, node: fx.Node, args: Any, kwargs: Any, known: dict[fx.Node, Any]) -> object:
        op = node.target
        if op is _torch_private.COND:
            return self._cond(*args)
        if op is _torch_private.WHILE_LOOP:
            return self._while_loop(*args)
        if op is torch.ops.higher_order.with_effects:
            self._effect(*args[1:], **kwargs)
            return None, None
        if not isinstance(op, OpOverload):
            return self._on_numbers(node, args)
        name, bound = op.name(), schemas.bind(op, args, kwargs)
        values = list(bound.values())
        if name in _SETTLED:
            return None
        if name == "aten::sym_size.int" and isinstance(args[0], Rows):
            return args[0].real if args[1] == 0 else args[0].padded.shape[1]
        if any(isinstance(value, Rows) for value in values):
            raise DataDependent("it takes a tensor whose size depends on the data")
        if name.startswith("aten::sym_"):
            return self._dims.size(node.meta["val"])
        if name == "aten::_local_scalar_dense":
            return numbers.number(args[0])
        if name == "aten::_assert_scalar":
            self.check(jnp.logical_not(numbers.number(args[0])), RuntimeError, args[1])
            return None
        if name == "aten::nonzero":
            return lowerings.nonzero(args[0])
        outs = _torch_private.tree_map_only(torch.Tensor, self._dims.spec, node.meta.get("val"))
        if name == "aten::as_strided":
            base, offset = _base(node), self._dims.size(node.meta["val"].storage_offset())
            values = [known[base], _dense_order(base), bound["stride"], offset]
            return self._apply(name, lowerings.as_strided, values, outs)
        if name == "aten::as_strided_scatter":
            order = _dense_order(node.all_input_nodes[0])
            return self._apply(name, lowerings.as_strided_scatter, [values[0], order, *values[1:]], outs)
        if name in EXPORT_LOWERINGS:
            return self._apply(name, EXPORT_LOWERINGS[name], values, outs)
        if (lowered_name := lowering_name(op)) is None:
            raise Refused(op, "it has no lowering")
        if isinstance(outs, Spec) and outs.nbytes == 0:
            return jnp.zeros(outs.shape, abstract(outs).dtype)
        return self._lower(op, lowered_name, bound, outs)

    def _effect(self, op: OpOverload, *args: Any, **kwargs: object) -> None:
        """Checks are reported in order, so the token that orders effects needs no value."""
        if op.name() != "aten::_linalg_check_errors":
            raise Refused(op, "it has a side effect")
        self.check((args[0] != 0).any(), torch.linalg.LinAlgError, f"{args[1]}: the matrix cannot be factored")

    def _on_numbers(self, node: fx.Node, args: Any) -> object:
        if node.target is operator.getitem:
            return args[0][args[1]]
        if type(node.meta.get("val")) in (int, torch.SymInt):
            # A size must stay a size, to shape the results of other ops.
            with contextlib.suppress(DataDependent, ValueError):
                return self._dims.size(node.meta["val"])
        if isinstance(node.target, str) or not numbers.is_arithmetic(node.target):
            raise Refused(node.target, "it has no lowering")
        return numbers.compute(node.target, *args)

    def _apply(self, name: str, lowering: Callable[..., object], args: list[object], outs: object) -> object:
        """Calls one of the lowerings that only an export has."""
        wanted = _torch_private.tree_map_only(Spec, abstract, outs)
        platforms.check_types(self._options.platform, jax.tree.leaves(wanted))
        context = Context(name, self._options, (wanted,))
        result = lowering(context, *args)
        self._report(name, context.checks)
        return jax.tree.map(lambda x, out: jnp.broadcast_to(cast(x, out.dtype), out.shape), result, wanted)

    def _lower(self, op: OpOverload, name: str, bound: dict[str, Any], outs: Any) -> object:
        """Calls the device's own lowering `name`."""
        schema, inputs = _torch_private.schema(op), list[Array]()

        def as_input(argument: Argument, value: Any) -> Spec:
            is_tensor = isinstance(value, Array) and not is_number(value)
            inputs.append(value if is_tensor else numbers.number(value))
            return _spec_of(inputs[-1], weak=not is_tensor)

        # FX has a list type of its own.
        values = {key: list(value) if isinstance(value, list) else value for key, value in bound.items()}
        template = argument_template(name, schema, values, as_input=as_input, as_constant=_as_constant)
        if LOWERINGS[name].random:
            assert self._seed is not None
            self._seed = after_draws(self._seed, 1)
            inputs.append(self._seed)
        returned = map_to_tuples(lambda spec: spec, [outs] if len(schema.returns) == 1 else outs or ())
        written = map_to_tuples(_spec_of, [bound[key] for key in LOWERINGS[name].mutates])
        lowered = LoweredOp(name, template, returned + written, self._options)
        lowered.trace()
        results, reports = lowered.call(*(cast(x, x.dtype) for x in inputs))
        self._report(name, zip(lowered.checks, reports))
        remaining = iter(results)
        nested = map_to_tuples(lambda _: next(remaining), lowered.outs)
        return nested[0] if len(schema.returns) == 1 else nested

    def _report(self, name: str, findings: Iterable[tuple[Check, Array]]) -> None:
        for check, report in findings:
            self.check(report[0] != 0, check.error, f"{name} was given a value or a size that it cannot take")

    def check(self, failed: Array, error: type[Exception], message: str) -> None:
        """Makes a call of the exported program raise this error if `failed` holds, and no earlier check has failed."""
        self.checks.append((error.__name__, message))
        self.status = jnp.where((self.status == 0) & failed, len(self.checks), self.status)

    def _run_from(self, state: _State, module: fx.GraphModule, inputs: Sequence[object]) -> tuple[list[Array], _State]:
        self.status, self._seed = state
        return self.run(module, inputs), _State(self.status, self._seed)

    def _cond(self, predicate: Array, if_true: fx.GraphModule, if_false: fx.GraphModule, inputs: list[Array]) -> object:
        state = _State(self.status, self._seed)
        branches = [functools.partial(self._run_from, state, module, inputs) for module in (if_true, if_false)]
        results, (self.status, self._seed) = lax.cond(numbers.number(predicate) != 0, *branches)
        return results

    def _while_loop(self, test: fx.GraphModule, body: fx.GraphModule, init: list[Array], shared: list[Array]) -> object:
        def tested(carry: list[Array], state: _State) -> tuple[Array, list[Array], _State]:
            (goes_on,), state = self._run_from(state, test, [*carry, *shared])
            return jnp.reshape(goes_on, ()) != 0, carry, state

        def step(loop: tuple[Array, list[Array], _State]) -> tuple[Array, list[Array], _State]:
            _, carry, state = loop
            return tested(*self._run_from(state, body, [*carry, *shared]))

        start = tested(list(map(jnp.asarray, init)), _State(self.status, self._seed))
        _, results, (self.status, self._seed) = lax.while_loop(operator.itemgetter(0), step, start)
        return results


def _spec_of(array: Array, weak: bool = False) -> Spec:
    return Spec(array.shape, TO_TORCH[array.dtype], weak)


def _as_constant(argument: Argument, value: object) -> object:
    if not isinstance(value, Array):
        return value
    if not schemas.holds_tensors(argument):
        raise DataDependent(f"its argument {argument.name} depends on the data")
    return Like(_spec_of(value))


def _base(node: fx.Node) -> fx.Node:
    """The node that made the storage of this view."""
    base = node
    while base.target is operator.getitem or getattr(base.target, "is_view", False):
        source = base.all_input_nodes[0]
        if base.target is operator.getitem and not getattr(source.target, "is_view", False):
            break
        base = source
    own, whole = node.meta["val"], base.meta["val"]
    if (own.dtype, own.is_conj(), own.is_neg()) != (whole.dtype, whole.is_conj(), whole.is_neg()):
        raise ValueError("its argument reinterprets a storage")
    return base


def _dense_order(node: fx.Node) -> Sequence[int]:
    """The order in which the node's dimensions lie in its storage, which they must fill."""
    fake = node.meta["val"]
    order: Sequence[int] = fake.dim_order()
    if fake.storage_offset() != 0 or not fake.permute(order).is_contiguous():
        raise ValueError("its argument is only a part of a storage")
    return order


def options_for(platform: str) -> CompileOptions:
    """Unlike `engine.options`, these leave out what concerns only this process's devices."""
    return CompileOptions(
        platform, engine.precision.on(expected_platform()), checks_values=_settings.value_checks.get()
    )
