"""Runs an op that has met a dynamic size: as a view, by its rule, or else on the exact shapes."""

from typing import Any

import torch
from torch import Tensor

from lazyxla._engine import failures
from lazyxla._frontend import aliasing
from lazyxla._frontend.op_rules import PaddingRule
from lazyxla._frontend.sizes import exact, padded, shapes
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.registry import Call, is_view, rule_for, rule_name, view_rule_for
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, dims, is_ours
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
    return exact.run_on_copies(op, args, kwargs)


def _run_view(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (function := view_rule_for(op)) is not None:
        try:
            return function(*args, **kwargs)
        except NoRule:
            pass
    return exact.run_on_alias(op, args, kwargs)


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
