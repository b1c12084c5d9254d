"""Declares padding rules, and gives a call the form in which a rule sees it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lazyxla import _torch_private
from lazyxla._frontend.op_rules import PaddingRule, rule_of
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.sizes.expr import Dim
from lazyxla._frontend.sizes.padded import Padded
from lazyxla._ir.nested import map_to_lists
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])


class Call(dict[str, Any]):
    """An op's arguments by name, with a `Padded` for each tensor."""

    op: OpOverload

    @property
    def name(self) -> str:
        return rule_name(self.op)

    def tensors(self) -> dict[str, Padded]:
        return {name: value for name, value in self.items() if type(value) is Padded}

    def run(self, /, **changes: Any) -> Any:
        """Runs the op on the buffers, with these arguments in place of its own."""
        bound = self | changes
        return schemas.call(self.op, dict(zip(bound, map_to_lists(_buffer, bound.values()))))

    def run_as(self, shape: Sequence[Dim], /, **changes: Any) -> Any:
        """`run`, for an op whose results all have this shape."""
        results = self.run(**changes)
        if isinstance(results, torch.Tensor):
            return padded.of_buffer(results, shape)
        return tuple(padded.of_buffer(result, shape) for result in results)


def _buffer(value: object) -> object:
    return value.data if type(value) is Padded else value


def _registrar(sees_buffers: bool) -> Callable[..., Callable[[Function], Function]]:
    def decorator(*names: str) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            for name in names:
                if rule_of(name).padding:
                    raise ValueError(f"{name} already has a rule")
                rule_of(name).padding = PaddingRule(function, sees_buffers)
            return function

        return add

    return decorator


#: Each takes names without an overload, such as "sum". A rule also serves the op's in-place form.
rule, composed = _registrar(sees_buffers=True), _registrar(sees_buffers=False)


@functools.cache
def rule_name(op: OpOverload) -> str:
    name = _torch_private.schema(op).name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def rule_for(op: OpOverload) -> PaddingRule | None:
    if any(argument.is_out for argument in _torch_private.schema(op).arguments):
        return None
    return rule_of(rule_name(op)).padding or (rule_of("pointwise").padding if torch.Tag.pointwise in op.tags else None)


@functools.cache
def is_view(op: OpOverload) -> bool:
    schema = _torch_private.schema(op)
    aliases = any(item.alias_info is not None and not item.alias_info.is_write for item in schema.returns)
    return aliases or view_rule_for(op) is not None


@functools.cache
def view_rule_for(op: OpOverload) -> Callable[..., Any] | None:
    return rule_of(op.name()).dynamic_view
