"""Runs an FX graph of ATen ops on JAX values, whose sizes may be symbolic."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx

from lazyxla import _torch_private
from lazyxla._compiler.export import views
from lazyxla._compiler.export.dims import DataDependent, Dims
from lazyxla._device import plans, scalars, schemas
from lazyxla._graph.node import Like, Spec, map_entries
from lazyxla._lowering.dtypes import TO_TORCH, cast
from lazyxla._lowering.evaluate import after_draws
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._lowering.trace import Lowered, abstract
from lazyxla._torch_private import OpOverload

#: They assert what tracing has already established.
_SETTLED = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range_for_size", "aten::sym_constrain_range")
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    torch.sym_max: jax.core.max_dim,
    torch.sym_min: jax.core.min_dim,
    torch.sym_float: lambda size: cast(size, jnp.float64),
    torch.sym_not: jnp.logical_not,
    torch.sym_sum: sum,
}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


class Refused(Exception):
    def __init__(self, op: Any, cause: str) -> None:
        self.op = op
        super().__init__(f"{op.name() if hasattr(op, 'name') else op} cannot be exported: {cause}")


class Rows(NamedTuple):
    """The result of `nonzero`: padded to its bound, with the number of rows that are real."""

    padded: Array
    count: Array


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
                    values[node] = self._call(node, args, kwargs)
                except Refused:
                    raise
                except Exception as error:
                    raise Refused(node.target, f"{type(error).__name__}: {error}") from error
        raise ValueError("The graph has no output")

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if op is _torch_private.COND:
            return self._cond(*args)
        if op is _torch_private.WHILE_LOOP:
            return self._while_loop(*args)
        if not isinstance(op, OpOverload):
            return self._on_numbers(op, args)
        name, bound = op.name(), schemas.bind(op, args, kwargs)
        values = list(bound.values())
        if name in _SETTLED:
            return None
        if name == "aten::sym_size.int" and isinstance(args[0], Rows):
            return args[0].count if args[1] == 0 else args[0].padded.shape[1]
        if any(isinstance(value, Rows) for value in values):
            raise DataDependent("it takes a tensor whose size depends on the data")
        if name.startswith("aten::sym_") and name != "aten::sym_is_contiguous":
            return self._dims.size(node.meta["val"])
        if name == "aten::_local_scalar_dense":
            return args[0].reshape(())
        if name == "aten::_assert_scalar":
            return self._check(jnp.logical_not(args[0]), RuntimeError, args[1])
        if name == "aten::nonzero":
            return _nonzero(args[0])
        outs = _torch_private.tree_map_only(torch.Tensor, self._dims.spec, node.meta.get("val"))
        if name == "aten::as_strided":
            return views.as_strided(values[0], _dense_order(node.all_input_nodes[0].meta["val"]), *values[1:])
        if name in views.VIEWS:
            wanted = _torch_private.tree_map_only(Spec, abstract, outs)
            result = views.VIEWS[name](wanted, *values)
            return jax.tree.map(lambda x, out: jnp.broadcast_to(cast(x, out.dtype), out.shape), result, wanted)
        if name not in LOWERINGS or _torch_private.schema(op).is_mutable:
            raise Refused(op, "it has no lowering")
        return self._lower(op, bound, outs)

    def _on_numbers(self, function: Any, args: Any) -> Any:
        if function in _COMPARISONS and any(map(jax.export.is_symbolic_dim, args)):
            args = map(jnp.asarray, args)
        if function in _ON_SIZES or getattr(function, "__module__", "") == "_operator":
            return _ON_SIZES.get(function, function)(*args)
        raise Refused(function, "it has no lowering")

    def _lower(self, op: OpOverload, bound: dict[str, Any], outs: Any) -> Any:
        name, schema, inputs = op.name(), _torch_private.schema(op), list[Array]()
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
            inputs.append(
                value
                if is_array
                else jnp.asarray(value, jnp.dtype(type(value)) if type(value) in scalars.DTYPES else jnp.int64)
            )
            is_number = not is_array or not schemas.holds_tensors(argument)
            return Spec(inputs[-1].shape, TO_TORCH[inputs[-1].dtype], weak=is_number)

        args = tuple(template(argument, bound[argument.name]) for argument in schema.arguments)
        if lowering.random:
            assert self._seed is not None
            self._seed = after_draws(self._seed, 1)
            args, inputs = (*args, scalars.SEED.spec), [*inputs, self._seed]
        entries = map_entries(lambda spec: spec, [outs] if len(schema.returns) == 1 else outs or ())
        written = (bound[key] for key in lowering.mutates)
        entries += tuple(None if x is None else Spec(x.shape, TO_TORCH[x.dtype]) for x in written)
        lowered = Lowered(name, args, entries, self._platform)
        results, reports = lowered.call(*inputs)
        for check, report in zip(lowered.checks, reports):
            self._check(report[0] != 0, check.error, f"{name} was given a value that it cannot take")
        remaining = iter(results)
        nested = map_entries(lambda _: next(remaining), lowered.outs)
        return nested[0] if len(schema.returns) == 1 else nested

    def _check(self, failed: Array, error: type[Exception], message: str) -> None:
        self.checks.append((error.__name__, message))
        self.status = jnp.where((self.status == 0) & failed, len(self.checks), self.status)

    def _inside(self, module: fx.GraphModule, inputs: Sequence[Any], state: Any) -> tuple[list[Any], Any]:
        """Runs a branch or a loop's body, which the status and the seed must be carried into and out of."""
        self.status, self._seed = state
        return self.run(module, inputs), (self.status, self._seed)

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> list[Any]:
        state = self.status, self._seed
        branches = [lambda module=module: self._inside(module, operands, state) for module in (if_true, if_false)]
        results, (self.status, self._seed) = lax.cond(jnp.reshape(predicate, ()) != 0, *branches)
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


def _nonzero(x: Array) -> Rows:
    flags = (x != 0).reshape(-1)
    places = jnp.argsort(~flags, stable=True)
    columns = []
    for size in reversed(x.shape):
        places, column = jnp.divmod(places, size)
        columns.insert(0, column)
    return Rows(jnp.stack(columns, 1) if columns else jnp.zeros((1, 0), jnp.int64), flags.sum())


def _dense_order(fake: torch.Tensor) -> Sequence[int]:
    order = fake.dim_order()
    if fake.storage_offset() != 0 or not fake.permute(order).is_contiguous():
        raise ValueError("its argument is only a part of a storage")
    return order
