"""Declares what an op does on dynamic sizes, in its `OpRule`. A rule that cannot take a call raises `NoRule`."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

from lazyxla import _torch_private
from lazyxla._frontend.op_rules import rule_of
from lazyxla._torch_private import OpOverload

Function = TypeVar("Function", bound=Callable[..., object])


def tensor_rule(*names: str) -> Callable[[Function], Function]:
    """The function is the kernel, below autograd, of an op that has no lowering. It takes the op's own arguments.

    The names have no overload. The rule of "copy" serves `copy` and `copy_`, but no `out=` form.
    """
    return _declare("dynamic_kernel", names)


def view_rule(*overloads: str) -> Callable[[Function], Function]:
    """The function takes a view op's own arguments, and returns an alias of the first."""
    return _declare("dynamic_view", overloads)


def rewrite_rule(*overloads: str) -> Callable[[Function], Function]:
    """The function replaces the op above autograd, so the gradient is that of the ops that the function calls."""
    return _declare("dynamic_rewrite", overloads)


def _declare(field: str, names: Iterable[str]) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        for name in names:
            if getattr(rule_of(name), field):
                raise ValueError(f"{name} already has a rule")
            setattr(rule_of(name), field, function)
        return function

    return add


@functools.cache
def rule_name(op: OpOverload) -> str:
    """The name under which the op's `tensor_rule` is declared: "add" for `aten::add_.Tensor`."""
    name = _torch_private.schema(op).name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def view_rule_for(op: OpOverload) -> Callable[..., object] | None:
    return rule_of(op.name()).dynamic_view


@functools.cache
def is_view(op: OpOverload) -> bool:
    """Whether the op's result shares its argument's storage. The schema of `_unsafe_view` does not admit to that."""
    schema = _torch_private.schema(op)
    aliases = any(item.alias_info is not None and not item.alias_info.is_write for item in schema.returns)
    return aliases or view_rule_for(op) is not None
