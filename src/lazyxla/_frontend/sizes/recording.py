"""Records a call with dynamic sizes as one padded op, whose rule in `_lowering/padding` keeps the padding out."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import rng, scalars, storage
from lazyxla._frontend.layout import Layout, Layouts, contiguous
from lazyxla._frontend.sizes import dynamic_plans, expr, in_graph, matching, padded
from lazyxla._frontend.sizes.dynamic_call import DynamicCall, form_of
from lazyxla._frontend.sizes.dynamic_plans import DynamicPlan, Planned
from lazyxla._frontend.sizes.expr import Dims, Expr
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.rule_table import rule_name
from lazyxla._ir.nested import flatten
from lazyxla._ir.window import storage_order
from lazyxla._lowering import schemas
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._torch_private import OpOverload


def record(op: OpOverload, lowering_name: str, args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
    """The op's results. Raises `NoRule` if the call must run on the exact shapes."""
    if (device := kwargs.get("device")) is not None and device.type != "xla":
        raise NoRule
    form = form_of(op, lowering_name)
    given = dict(zip(form.parameters, args), **kwargs)
    with engine.lock if schemas.written_by(op) else contextlib.nullcontext():
        call = DynamicCall.of(form, given)
        planned = dynamic_plans.find(call) or _with_matched_sizes(call, given)
        plan, dynamic, nodes = planned.plan, planned.dynamic, _record(planned)
        new = [_new_tensor(entry, plan, dynamic, nodes, op) for entry in plan.at_stand_ins.new]
        for name, entry in plan.at_stand_ins.writes:
            if isinstance(entry, Layout) and (node := next(nodes, None)):
                _write(given[name], node, plan.shape_of(entry, dynamic))
    returns = _torch_private.schema(op).returns
    results = [given[schemas.written_by(op)[0]] if item.alias_info else new.pop(0) for item in returns]
    return results[0] if len(results) == 1 else tuple(results) or None


def _with_matched_sizes(call: DynamicCall, given: dict[str, object]) -> Planned:
    # Autograd would compare a gradient's sizes with its tensor's, and so read them after all.
    has_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in flatten(given.values()))
    return (None if has_gradient else matching.with_fixed_size(call)) or matching.with_equal_sizes(call)


def _record(planned: Planned) -> Iterator[Node]:
    call, plan, dynamic, requirements = planned
    for condition, complaint in requirements:
        in_graph.require(condition, RuntimeError, f"{complaint}, at a size of {{value}}", expr.symbols(condition)[0])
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
