"""Records a call with dynamic sizes as one padded op, whose rule in `_lowering/padding` keeps the padding out."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import rng, scalars, size_rules, storage
from lazyxla._frontend.layout import Layout, Layouts, contiguous
from lazyxla._frontend.sizes import dynamic_plans, expr, in_graph, on_host, padded, shape_checks
from lazyxla._frontend.sizes.dynamic_call import DynamicCall, form_of
from lazyxla._frontend.sizes.dynamic_plans import DynamicPlan
from lazyxla._frontend.sizes.expr import Dim, Dims, Expr
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.rule_table import rule_name
from lazyxla._ir.nested import flatten
from lazyxla._ir.window import storage_order
from lazyxla._lowering import schemas
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._torch_private import OpOverload

_Planned = tuple[DynamicCall, DynamicPlan, list[Expr]]


def record(op: OpOverload, lowering_name: str, args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
    """The op's results. Raises `NoRule` if the call must run on the exact shapes."""
    if (device := kwargs.get("device")) is not None and device.type != "xla":
        raise NoRule
    form = form_of(op, lowering_name)
    given = dict(zip(form.parameters, args), **kwargs)
    with engine.lock if schemas.written_by(op) else contextlib.nullcontext():
        call = DynamicCall.of(form, args, kwargs)
        call, plan, dynamic = _planned(call) or _with_fixed_size(call, given) or _with_equal_sizes(call)
        nodes = _record(call, plan, dynamic)
        new = [_new_tensor(entry, plan, dynamic, nodes, op) for entry in plan.at_stand_ins.new]
        for name, entry in plan.at_stand_ins.writes:
            if isinstance(entry, Layout) and (node := next(nodes, None)):
                _write(given[name], node, plan.shape_of(entry, dynamic))
    returns = _torch_private.schema(op).returns
    results = [given[schemas.written_by(op)[0]] if item.alias_info else new.pop(0) for item in returns]
    return results[0] if len(results) == 1 else tuple(results) or None


def _planned(call: DynamicCall) -> _Planned | None:
    try:
        plan, dynamic = dynamic_plans.find(call, call.computed_sizes())
    except size_rules.REFUSALS:
        return None
    return plan and (call, plan, dynamic)


def _dynamic_sizes(call: DynamicCall) -> list[Expr]:
    return [size for size in dict(call.integers()) if isinstance(size, Expr)]


def _with_fixed_size(call: DynamicCall, given: dict[str, object]) -> _Planned | None:
    """For a size from data that only one fixed size of the call could match. The program checks that it does.

    Autograd would have to compare the two sizes after all, and a size rule may have requirements of its own.
    """
    dynamic, declared = _dynamic_sizes(call), call.form.declaration
    has_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in flatten(given.values()))
    if len(dynamic) != 1 or on_host.is_known(size := dynamic[0]) or has_gradient or not declared or declared.rule:
        return None

    def at(length: int) -> _Planned | None:
        return _planned(call.replacing({size: length}, Padded.resized))

    lengths = [n for n in dict(call.integers()) if isinstance(n, int) and max(size.low, 2) <= n <= size.high]
    matches = [length for length in lengths if at(length)]
    broadcasts = torch.Tag.pointwise in call.form.lowered_op.tags
    if len(matches) != 1 or at(0) or (at(1) and not broadcasts):
        return None
    (length,), is_broadcast = matches, bool(at(1))
    holds = expr.compare("eq", (size - length) * (size - 1) if is_broadcast else size - length, 0)
    message = f"{call.form.op.name()}: a tensor of size {{value}} must match one of size {length}"
    in_graph.require(holds, RuntimeError, message, size)
    return _planned(call.replacing({size: length}, _stretched if is_broadcast else Padded.resized))


def _stretched(x: Padded, shape: Dims) -> Padded:
    """`x` at fixed sizes, each of which its dynamic size either equals, or broadcasts to from 1."""
    tensor = x.resized(shape).to_buffer()
    for dim, size in enumerate(x.shape):
        if isinstance(size, Expr):
            last = storage.from_node(in_graph.node_of(size)) - 1
            tensor = tensor.index_select(
                dim, torch.arange(tensor.shape[dim], device=tensor.device).minimum(last).relu()
            )
    return padded.from_buffer(tensor, shape)


def _with_equal_sizes(call: DynamicCall) -> _Planned:
    """Reads the sizes, and gives those that are equal one expression, as few of them as the op needs."""
    dynamic = _dynamic_sizes(call)
    on_host.read_all(dynamic)
    firsts: dict[int, Dim] = {}
    among_themselves: dict[Dim, Dim] = {size: firsts.setdefault(on_host.read(size), size) for size in dynamic}
    fixed = {size for size in dict(call.integers()) if isinstance(size, int)} - {1}
    for lengths in ((), fixed, {*fixed, 1}):
        choices = [value for value in firsts if value in lengths]
        for chosen in itertools.chain.from_iterable(
            itertools.combinations(choices, n) for n in range(len(choices) + 1)
        ):
            as_fixed: dict[Dim, Dim] = {size: on_host.read(size) for size in dynamic if on_host.read(size) in chosen}
            if planned := _planned(call.replacing({**among_themselves, **as_fixed}, Padded.resized)):
                for size, length in as_fixed.items():
                    if length == 1:
                        shape_checks.pin(size)
                return planned
    raise NoRule


def _record(call: DynamicCall, plan: DynamicPlan, dynamic: Sequence[Expr]) -> Iterator[Node]:
    for index, error, message in plan.emptiness:
        in_graph.require(expr.compare("gt", dynamic[index], 0), error, message)
    counters[f"xla::{_torch_private.schema(call.form.op).name.removeprefix('aten::')}"] += 1
    inputs = call.inputs()
    if LOWERINGS[call.form.name].random:
        inputs.append(Node(scalars.SEED, (), rng.draw(call.arguments.get("generator"))))
    inputs += [in_graph.node_of(dynamic[index]) for index in plan.variables]
    return iter(engine.record_all(plan.op, inputs) if plan.op else ())


def _new_tensor(
    entry: Layouts, plan: DynamicPlan, dynamic: Sequence[Expr], nodes: Iterator[Node], op: OpOverload
) -> object:
    if not isinstance(entry, Layout):
        return entry and [_new_tensor(item, plan, dynamic, nodes, op) for item in entry]
    shape, node = plan.shape_of(entry, dynamic), next(nodes, None)
    if shape == entry.shape:
        return storage.new_tensor(entry, node)
    return padded.new_tensor(node, shape, storage_order(entry.stride), entry.dtype, rule_name(op))


def _write(target: Any, node: Node, shape: Dims) -> None:
    value = Padded(node, contiguous(node.op.spec.shape, node.op.spec.dtype), shape)
    padded.write(target, value.resized(padded.strided_parts(target)[0]), is_new=True)
