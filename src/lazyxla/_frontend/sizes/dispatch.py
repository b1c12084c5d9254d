"""Runs an op that has met a dynamic size: by its rule, or else on the exact shapes."""

import functools
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine import failures
from lazyxla._frontend import aliasing
from lazyxla._frontend.op_rules import PaddingRule, rule_of
from lazyxla._frontend.sizes import exact, padded
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import is_view, rule_name, view_rule_for
from lazyxla._frontend.sizes.rules.pointwise import pointwise
from lazyxla._frontend.sizes.shape_checks import aligned_with
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, dims, is_ours
from lazyxla._ir.nested import flatten
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload


def run(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Takes over a call in which a kernel met a dynamic size, below autograd."""
    try:
        return _run_view(op, args, kwargs) if is_view(op) else _run_op(op, args, kwargs)
    except AttributeError:
        # Only our own sizes have a value. Looking for others beforehand would slow every call.
        operands = flatten([*args, *kwargs.values()])
        numbers = [size for x in operands for size in (x.shape if isinstance(x, Tensor) else [x])]
        if any(isinstance(number, SYMBOLIC) and not is_ours(number) for number in numbers):
            raise RuntimeError(f"{op} got a symbolic size that did not come from the xla device") from None
        raise


def is_refusal(error: Exception) -> bool:
    """Whether an op raised `error` for its arguments. The message would show bounds, so the exact shapes decide."""
    is_about_arguments = not (isinstance(error, torch.OutOfMemoryError) or failures.is_late(error))
    return is_about_arguments and isinstance(error, NoRule | RuntimeError | IndexError | ValueError)


@functools.cache
def rule_for(op: OpOverload) -> PaddingRule | None:
    """The op's padding rule. An op that PyTorch tags as pointwise need not declare one."""
    if any(argument.is_out for argument in _torch_private.schema(op).arguments):
        return None
    default = PaddingRule(pointwise, sees_buffers=True) if torch.Tag.pointwise in op.tags else None
    return rule_of(rule_name(op)).padding or default


def _run_view(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if rule := view_rule_for(op):
        try:
            return rule(*args, **kwargs)
        except NoRule:
            pass
    return exact.run_on_alias(op, args, kwargs)


def _run_op(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if rule := rule_for(op):
        try:
            return _apply(rule, op, schemas.bind(op, args, kwargs))
        except Exception as error:
            if not is_refusal(error):
                raise
    return exact.run_on_copies(op, args, kwargs)


def _apply(rule: PaddingRule, op: OpOverload, bound: dict[str, Any]) -> object:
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
    call = PaddedCall(op, bound)
    result = rule.function(call)
    if in_place:
        padded.write(target, aligned_with(result, shape))
        return target
    return _as_tensors(result, call.name)


def _as_tensors(result: Result, op_name: str) -> object:
    if type(result) is Padded:
        return padded.to_tensor(result, op_name)
    return tuple([_as_tensors(item, op_name) for item in result]) if type(result) is tuple else result
