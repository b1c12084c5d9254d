"""Runs an FX graph of ATen ops on JAX values, whose sizes may be symbolic."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx

from lazyxla import _settings, _torch_private
from lazyxla._engine.engine import engine
from lazyxla._export import (
    interpolation,  # noqa: F401
    masks,
    numbers,
    views,
)
from lazyxla._export.dims import DataDependent, Dims
from lazyxla._export.forms import FORMS
from lazyxla._export.masks import Rows
from lazyxla._frontend import plans, scalars
from lazyxla._ir.nested import map_to_tuples
from lazyxla._ir.op import Like, Spec
from lazyxla._lowering import platforms, schemas
from lazyxla._lowering.context import Check, Context
from lazyxla._lowering.dtypes import TO_TORCH, cast, is_number
from lazyxla._lowering.evaluate import after_draws
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._lowering.trace import LoweredOp, abstract
from lazyxla._torch_private import OpOverload

#: They assert what tracing has already established.
_SETTLED = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range_for_size", "aten::sym_constrain_range")


class Refused(Exception):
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


class Interpreter:
    def __init__(self, dims: Dims, platform: str, seed: Array | None) -> None:
        self._dims, self._platform, self._seed = dims, platform, seed
        #: The error's type and the op's name for each check. `status` is the number of the first that failed, or 0.
        self.checks: list[tuple[str, str]] = []
        self.status: Array = jnp.int32(0)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return _torch_private.tree_leaves(args[0]) if isinstance(args[0], Array) else list(args[0])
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

    def _call(self, node: fx.Node, args: Any, kwargs: Any, known: dict[fx.Node, Any]) -> Any:
        op: Any = node.target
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
            return self.check(jnp.logical_not(numbers.number(args[0])), RuntimeError, args[1])
        if name == "aten::nonzero":
            return masks.nonzero(args[0])
        outs = _torch_private.tree_map_only(torch.Tensor, self._dims.spec, node.meta.get("val"))
        if name == "aten::as_strided":
            base, offset = _base(node), self._dims.size(node.meta["val"].storage_offset())
            return self._apply(name, views.as_strided, [known[base], _dense_order(base), bound["stride"], offset], outs)
        if name == "aten::as_strided_scatter":
            order = _dense_order(node.all_input_nodes[0])
            return self._apply(name, views.as_strided_scatter, [values[0], order, *values[1:]], outs)
        if name in FORMS:
            return self._apply(name, FORMS[name], values, outs)
        if lowering_name(op) is None:
            raise Refused(op, "it has no lowering")
        if isinstance(outs, Spec) and outs.nbytes == 0:
            return jnp.zeros(outs.shape, abstract(outs).dtype)
        return self._lower(op, bound, outs)

    def _effect(self, op: OpOverload, *args: Any, **kwargs: Any) -> None:
        """Checks are reported in order, so the token that orders effects needs no value."""
        if op.name() != "aten::_linalg_check_errors":
            raise Refused(op, "it has a side effect")
        self.check((args[0] != 0).any(), torch.linalg.LinAlgError, f"{args[1]}: the matrix cannot be factored")

    def _on_numbers(self, node: fx.Node, args: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        if type(node.meta.get("val")) in (int, torch.SymInt):
            # A size must stay one, to shape the results of other ops.
            with contextlib.suppress(DataDependent, ValueError):
                return self._dims.size(node.meta["val"])
        if not numbers.is_arithmetic(node.target):
            raise Refused(node.target, "it has no lowering")
        return numbers.compute(node.target, *args)

    def _apply(self, name: str, form: Any, args: list[Any], outs: Any) -> Any:
        wanted = _torch_private.tree_map_only(Spec, abstract, outs)
        platforms.check_types(self._platform, jax.tree.leaves(wanted))
        context = Context(name, options_for(self._platform), (wanted,))
        result = form(context, *args)
        self._report(name, context.checks)
        return jax.tree.map(lambda x, out: jnp.broadcast_to(cast(x, out.dtype), out.shape), result, wanted)

    def _lower(self, op: OpOverload, bound: dict[str, Any], outs: Any) -> Any:
        name, schema, inputs = lowering_name(op) or "", _torch_private.schema(op), list[Array]()
        lowering = LOWERINGS[name]

        def template(argument: Any, value: Any) -> Any:
            if value is None or argument.name in plans.PLACEMENT:
                return None
            if isinstance(value, list | tuple):
                return tuple(template(argument, item) for item in value)
            is_array = isinstance(value, Array)
            if not plans.is_input(argument, name):
                if is_array and not schemas.holds_tensors(argument):
                    raise DataDependent(f"its argument {argument.name} depends on the data")
                return Like(Spec(value.shape, TO_TORCH[value.dtype])) if is_array else value
            inputs.append(value if is_array and not is_number(value) else numbers.number(value))
            return Spec(inputs[-1].shape, TO_TORCH[inputs[-1].dtype], weak=not is_array or is_number(value))

        args = tuple(template(argument, bound[argument.name]) for argument in schema.arguments)
        if lowering.random:
            assert self._seed is not None
            self._seed = after_draws(self._seed, 1)
            args, inputs = (*args, scalars.SEED.spec), [*inputs, self._seed]
        entries = map_to_tuples(lambda spec: spec, [outs] if len(schema.returns) == 1 else outs or ())
        written = (bound[key] for key in lowering.mutates)
        entries += tuple(None if x is None else Spec(x.shape, TO_TORCH[x.dtype]) for x in written)
        lowered = LoweredOp(name, args + plans.default_float(), entries, options_for(self._platform))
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
        self.checks.append((error.__name__, message))
        self.status = jnp.where((self.status == 0) & failed, len(self.checks), self.status)

    def _inside(self, module: fx.GraphModule, inputs: Sequence[Any], state: Any) -> tuple[list[Any], Any]:
        """Runs a branch or a loop's body, which the status and the seed must be carried into and out of."""
        self.status, self._seed = state
        return self.run(module, inputs), (self.status, self._seed)

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> list[Any]:
        state = self.status, self._seed
        branches = [lambda module=module: self._inside(module, operands, state) for module in (if_true, if_false)]
        results, (self.status, self._seed) = lax.cond(numbers.number(predicate) != 0, *branches)
        return results

    def _while_loop(self, test: Any, body: Any, carried: Sequence[Any], shared: Sequence[Any]) -> list[Any]:
        def tested(values: list[Any], state: Any) -> Any:
            (goes_on,), state = self._inside(test, [*values, *shared], state)
            return jnp.reshape(goes_on, ()) != 0, values, state

        start = tested(list(map(jnp.asarray, carried)), (self.status, self._seed))
        _, results, (self.status, self._seed) = lax.while_loop(
            operator.itemgetter(0), lambda loop: tested(*self._inside(body, [*loop[1], *shared], loop[2])), start
        )
        return results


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
    fake = node.meta["val"]
    order = fake.dim_order()
    if fake.storage_offset() != 0 or not fake.permute(order).is_contiguous():
        raise ValueError("its argument is only a part of a storage")
    return order


def options_for(platform: str) -> CompileOptions:
    return CompileOptions(platform, engine.matmul_precision, checks_values=_settings.value_checks.get())
