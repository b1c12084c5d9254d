"""Runs an op that has met a dynamic size: as a view, by its rule, or else on the exact shapes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine import failures
from lazyxla._frontend import aliasing
from lazyxla._frontend.op_rules import PaddingRule, rule_of
from lazyxla._frontend.sizes import padded, shapes, sizes, views
from lazyxla._frontend.sizes.expr import Expr
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.registry import Call, rule_for, rule_name
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, dims, from_torch, is_ours
from lazyxla._ir.nested import flatten, map_to_lists
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload


def is_refusal(error: Exception) -> bool:
    """Whether an op raised it for its arguments. On padded shapes the message would be wrong, so exact ones decide."""
    is_about_arguments = not (isinstance(error, torch.OutOfMemoryError) or failures.is_late(error))
    return is_about_arguments and isinstance(error, NoRule | RuntimeError | IndexError | ValueError)


def run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes over a call in which a kernel met a dynamic size."""
    try:
        return _run(op, args, kwargs)
    except AttributeError:
        # Only our own sizes have a value. Looking for others beforehand would slow every call.
        operands = flatten([*args, *kwargs.values()])
        numbers = [size for x in operands for size in (x.shape if isinstance(x, Tensor) else [x])]
        if any(isinstance(number, SYMBOLIC) and not is_ours(number) for number in numbers):
            raise RuntimeError(f"{op} got a symbolic size that did not come from the xla device") from None
        raise


def _run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_view(op):
        return _run_view(op, args, kwargs)
    rule = rule_for(op)
    if rule is not None:
        try:
            return _apply(rule, op, schemas.bind(op, args, kwargs))
        except Exception as error:
            if not is_refusal(error):
                raise
    return _run_exact(op, schemas.bind(op, args, kwargs))


@functools.cache
def is_view(op: OpOverload) -> bool:
    schema = _torch_private.schema(op)
    aliases = any(item.alias_info is not None and not item.alias_info.is_write for item in schema.returns)
    return aliases or _view_of(op) is not None


@functools.cache
def _view_of(op: OpOverload) -> Callable[..., Any] | None:
    return rule_of(op.name()).dynamic_view


def _run_view(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (function := _view_of(op)) is not None:
        try:
            return function(*args, **kwargs)
        except NoRule:
            pass
    count_exact(op)
    return op(views.exact_alias(args[0]), *map_to_lists(read_number, args[1:]), **kwargs)


def _apply(rule: PaddingRule, op: OpOverload, bound: dict[str, Any]) -> Any:
    in_place = schemas.written_by(op) == ["self"]
    if in_place:
        target = bound["self"]
        shape = dims(target.shape)
        is_expanded = any(step == 0 and size != 1 for size, step in zip(shape, dims(target.stride())))
        if is_expanded and rule_name(op) not in ("fill", "zero", "set") and torch.Tag.inplace_view not in op.tags:
            raise aliasing.overlap_error()
    if not rule.sees_buffers:
        result = schemas.call(op, bound, instead=rule.function)
        return result if not in_place or result is target else target.copy_(result)
    call = Call(zip(bound, map_to_lists(_as_padded, bound.values())))
    call.op = op
    result = rule.function(call)
    if in_place:
        padded.write(target, shapes.aligned_with(result, shape))
        return target
    return _as_tensors(result, call.name)


def _as_padded(value: Any) -> Any:
    if not isinstance(value, Tensor) or (value.is_cpu and value.dim() == 0):
        return value
    found = padded.read(value)
    if found.layout.numel == 0 and 0 not in found.shape:
        raise NoRule
    return found


def _as_tensors(result: Any, maker: str) -> Any:
    if type(result) is Padded:
        return padded.wrap(result, maker)
    return type(result)(_as_tensors(item, maker) for item in result) if type(result) in (tuple, list) else result


def count_exact(op: OpOverload) -> None:
    counters[f"ExactShape::{_torch_private.schema(op).name.partition('::')[2]}"] += 1
    remedy = "Each size then compiles a program. Use other ops on this dimension, or pad it yourself."
    events.note(events.SIZE_READ, f"{op.name()} has no rule for these dynamic sizes, and ran on the exact ones", remedy)


def read_number(value: Any) -> Any:
    return sizes.read(from_torch(value)) if isinstance(value, SYMBOLIC) else value


def dynamic_sizes_in(values: Any) -> list[Expr]:
    found: list[Any] = []
    for value in flatten(values):
        found += dims(value.shape) if isinstance(value, Tensor) else [from_torch(value)]
    return [size for size in found if isinstance(size, Expr)]


def _run_exact(op: OpOverload, bound: dict[str, Any]) -> Any:
    """Runs the op on copies without padding, and writes back to the arguments that it writes."""
    if unknown := dynamic_sizes_in(list(bound.values())):
        count_exact(op)
        sizes.read_all(unknown)
    copies: dict[int, Tensor] = {}

    def exact(value: Any) -> Any:
        if not isinstance(value, Tensor) or not padded.is_dynamic(value):
            return read_number(value)
        if id(value) not in copies:
            found = padded.read(value)
            copies[id(value)] = found.resized(list(map(sizes.read, found.shape))).data
        return copies[id(value)]

    results = schemas.call(op, dict(zip(bound, map_to_lists(exact, bound.values()))))
    written = [tensor for tensor in flatten([bound[name] for name in schemas.written_by(op)]) if id(tensor) in copies]
    for tensor in written:
        copy = copies[id(tensor)]
        if copy.shape == tuple(map(read_number, tensor.shape)):
            padded.write(tensor, padded.read(copy).resized(dims(tensor.shape)))
        else:
            torch.ops.aten.resize_.default(tensor, copy.shape).copy_(copy)
    originals = {id(copies[id(tensor)]): tensor for tensor in written}
    return _torch_private.tree_map_only(Tensor, lambda result: originals.get(id(result), result), results)
