"""The table of rules, and a call as a rule sees it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from lazyxla import _torch_private
from lazyxla._frontend import schemas
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.sizes.expr import Dim
from lazyxla._frontend.sizes.padded import Padded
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
        args, kwargs = schemas.split(self.op, {name: _buffers(value) for name, value in (self | changes).items()})
        return self.op(*args, **kwargs)

    def run_as(self, shape: Sequence[Dim], /, **changes: Any) -> Any:
        """`run`, for an op whose results all have this shape."""
        results = self.run(**changes)
        if isinstance(results, torch.Tensor):
            return padded.of_buffer(results, shape)
        return tuple(padded.of_buffer(result, shape) for result in results)


def _buffers(value: Any) -> Any:
    if type(value) is list:
        return list(map(_buffers, value))
    return value.data if type(value) is Padded else value


class Rule(NamedTuple):
    function: Callable[..., Any]
    #: The function takes a `Call`. Otherwise it takes the op's own arguments, and is written in ops that have rules.
    sees_buffers: bool


RULES: dict[str, Rule] = {}


def _registrar(sees_buffers: bool) -> Callable[..., Callable[[Function], Function]]:
    def decorator(*names: str) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            for name in names:
                if name in RULES:
                    raise ValueError(f"{name} already has a rule")
                RULES[name] = Rule(function, sees_buffers)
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
def rule_for(op: OpOverload) -> Rule | None:
    if any(argument.is_out for argument in _torch_private.schema(op).arguments):
        return None
    return RULES.get(rule_name(op)) or (RULES["pointwise"] if torch.Tag.pointwise in op.tags else None)
