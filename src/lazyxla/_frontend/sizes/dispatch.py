"""Runs an op that has met a dynamic size: by its rule, or else on the exact shapes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine import failures
from lazyxla._frontend import aliasing, lists, size_rules
from lazyxla._frontend.op_rules import rule_of
from lazyxla._frontend.sizes import exact, recording
from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.rule_table import is_view, rule_name, view_rule_for
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, dims, is_ours
from lazyxla._ir.nested import flatten
from lazyxla._lowering import schemas
from lazyxla._lowering.padding import table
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
def rule_for(op: OpOverload) -> Callable[[tuple[object, ...], dict[str, object]], object] | None:
    """What runs the op on dynamic sizes. One with a lowering needs a padding rule, and a declaration of its sizes."""
    if any(argument.is_out for argument in _torch_private.schema(op).arguments) or lists.is_written_in_place(op):
        return None
    if kernel := rule_of(rule_name(op)).dynamic_kernel:
        return functools.partial(_run_kernel, kernel, op)
    name = rule_of(op.name()).recorded_as
    if name and size_rules.declaration_of(name) and table.rule_for(name):
        return functools.partial(recording.record, op, name)
    return None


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
            if schemas.written_by(op) == ["self"]:
                _refuse_overlap(op, args[0])
            return rule(args, kwargs)
        except Exception as error:
            if not is_refusal(error):
                raise
    return exact.run_on_copies(op, args, kwargs)


def _refuse_overlap(op: OpOverload, target: Any) -> None:
    is_expanded = any(step == 0 and size != 1 for size, step in zip(dims(target.shape), dims(target.stride())))
    if is_expanded and rule_name(op) not in ("fill", "zero", "set") and torch.Tag.inplace_view not in op.tags:
        raise aliasing.overlap_error()


def _run_kernel(
    kernel: Callable[..., object], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, object]
) -> object:
    result = schemas.call(op, schemas.bind(op, args, kwargs), instead=kernel)
    return args[0].copy_(result) if schemas.written_by(op) == ["self"] and result is not args[0] else result
