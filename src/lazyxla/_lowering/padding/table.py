"""The table of padding rules, and the decorator that adds to it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from lazyxla import _torch_private
from lazyxla._lowering.registry import qualify

Function = TypeVar("Function", bound=Callable[..., Any])
Template = tuple[Any, ...]


class Rule(NamedTuple):
    """How one op runs on padded tensors. The docstring of `padding_rule` explains the options."""

    function: Callable[..., Any]
    varying: tuple[str | int, ...] = ()
    restate: Callable[[Template], Template] | None = None
    restate_like: Callable[[Template, Template], Template | None] | None = None


_RULES: dict[str, Rule] = {}
#: The name under which the rule of all ops that PyTorch tags as pointwise is declared.
POINTWISE = "lazyxla::pointwise"


def padding_rule(
    *names: str,
    varying: tuple[str | int, ...] = (),
    restate: Callable[[Template], Template] | None = None,
    restate_like: Callable[[Template, Template], Template | None] | None = None,
) -> Callable[[Function], Function]:
    """Registers a function that takes a `PaddedCall`, and returns what the op's lowering would, at the results' bounds.

    No padding may reach a real element of a result, or fail a check. The rule may count on the real sizes being valid
    for the op, and on nothing else about them. It raises `Unsupported` for a call that it cannot get right.

    Args:
        names: an overload such as "max.dim", or a name such as "sum" for all overloads that have no rule of their own.
        varying: the arguments whose integers may change from run to run, such as a size or a shift. The engine's own
            ops have no schema, and give positions.
        restate: turns the op's argument template into one that is the same at all sizes but for its integers.
        restate_like: for an op whose restated template leaves out sizes of 1. It takes the op's template and that of a
            model with fewer such sizes, and restates the first as the model's would be, or gives None if it cannot.
    """

    def register(function: Function) -> Function:
        for name in map(qualify, names):
            if name in _RULES:
                raise ValueError(f"{name} already has a padding rule")
            _RULES[name] = Rule(function, varying, restate, restate_like)
        return function

    return register


def forget_rule(name: str) -> None:
    _RULES.pop(name, None)
    varying_positions.cache_clear()


def rule_for(name: str) -> Rule | None:
    """The rule of the op that has this lowering."""
    if found := _RULES.get(name) or _RULES.get(name.partition(".")[0]):
        return found
    is_pointwise = _torch_private.is_op(name) and torch.Tag.pointwise in _torch_private.find_op(name).tags
    return _RULES[POINTWISE] if is_pointwise else None


@functools.cache
def argument_names(name: str) -> list[str]:
    """Those of the op's schema. The engine's own ops have none."""
    if not _torch_private.is_op(name):
        return []
    return [argument.name for argument in _torch_private.schema(_torch_private.find_op(name)).arguments]


@functools.cache
def varying_positions(name: str) -> frozenset[int]:
    """The positions of the arguments whose integers may differ between two calls that count as the same op."""
    if rule := rule_for(name):
        named = [at for at, argument in enumerate(argument_names(name)) if argument in rule.varying]
        return frozenset([*named, *(at for at in rule.varying if isinstance(at, int))])
    arguments = _torch_private.schema(_torch_private.find_op(name)).arguments if argument_names(name) else ()
    return frozenset(at for at, argument in enumerate(arguments) if "SymInt" in str(argument.real_type))
