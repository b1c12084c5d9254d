"""The table of declarations, and the two ways to add to it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from lazyxla import _torch_private
from lazyxla._frontend.size_rules.arithmetic import Requirement, Shape, thread
from lazyxla._lowering.registry import qualify

Rule = TypeVar("Rule", bound=Callable[..., Shape | None])


@dataclass(frozen=True)
class Declaration:
    """How one op treats sizes. The docstring of `size_rule` explains the fields."""

    rule: Callable[..., Shape | None] | None = None
    sizes: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    regime: Callable[..., Hashable] | None = None


#: By the name of the op's lowering.
DECLARATIONS: dict[str, Declaration] = {}


def declaration_of(name: str) -> Declaration | None:
    """PyTorch's own ops that it tags as pointwise, and its `_foreach_` ops, count as declared by `renames`."""
    if name in DECLARATIONS or not name.startswith("aten::"):
        return DECLARATIONS.get(name)
    is_pointwise = name.startswith("aten::_foreach_") or torch.Tag.pointwise in _torch_private.find_op(name).tags
    return Declaration() if is_pointwise else None


def _declare(names: str, declaration: Declaration) -> None:
    for name in map(qualify, names.split()):
        if name in DECLARATIONS:
            raise ValueError(f"The sizes of {name} are already declared")
        DECLARATIONS[name] = declaration


def renames(
    names: str,
    *,
    sizes: tuple[str, ...] = (),
    numbers: tuple[str, ...] = (),
    regime: Callable[..., Hashable] | None = None,
) -> None:
    """Declares that these ops, named with spaces between them, only rename sizes. The options are as for `size_rule`.

    Each size of such an op's results is 0, 1 or a size of an argument. Whether PyTorch and the lowering accept a call
    depends only on which sizes are 0 or 1, and which are equal. `mm` is such an op. `cat` and `topk` are not.
    """
    _declare(names, Declaration(None, sizes, numbers, regime))


def size_rule(
    names: str,
    *,
    sizes: tuple[str, ...] = (),
    numbers: tuple[str, ...] = (),
    regime: Callable[..., Hashable] | None = None,
) -> Callable[[Rule], Rule]:
    """Registers a function as the rule of ops that compute a size, or need more of their sizes than `renames` allows.

    The function gets as many of the schema's arguments as it takes, in order, with a shape for each tensor. It may ask
    for later ones by keyword. It returns the shape of the result that has computed sizes, or None if no result has any.
    It must refuse, through `require` or `same`, the sizes that PyTorch would refuse or that the lowering would decline.
    The sizes may be dynamic, and the program then checks what `require` is given, so that must be what PyTorch needs.
    It need not check dtypes, ranks, constants or that two sizes of its arguments are equal: a sibling has passed those.

    Args:
        sizes: integer arguments, or lists of them, that are sizes, such as the `size` of `zeros`.
        numbers: other arguments that may change along with the sizes, such as the end of `arange`. The rule vouches for
            their values. Siblings agree only on whether each is negative, 0, 1 or more.
        regime: for an op whose CPU kernel is chosen by the magnitude of sizes. It is called as the rule is, and calls
            are siblings only if it gives them the same answer.
    """

    def register(rule: Rule) -> Rule:
        _declare(names, Declaration(rule, sizes, numbers, regime))
        return rule

    return register


def apply(function: Callable[..., Any] | None, names: Iterable[str], values: Sequence[object]) -> Any:
    """Calls a rule or a regime with as many of the op's arguments as it takes, and with those that it names."""
    if function is None:
        return None
    code = function.__code__
    count = code.co_argcount
    if not code.co_kwonlyargcount:
        return function(*values[:count])
    named = dict(zip(names, values))
    return function(
        *values[:count], **{name: named[name] for name in code.co_varnames[count:][: code.co_kwonlyargcount]}
    )


def apply_to_dynamic(
    rule: Callable[..., Shape | None], names: Iterable[str], values: Sequence[object]
) -> tuple[Shape, list[Requirement]]:
    """The sizes that the rule computes, and what it requires, which only counts if the call is then recorded."""
    thread.requirements = []
    try:
        return apply(rule, names, values) or (), thread.requirements
    finally:
        del thread.requirements  # They would keep the sizes' nodes alive.
