"""A call of an op that has a lowering, with dynamic sizes in its tensors or among its arguments."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.node import Node
from lazyxla._frontend import scalars, size_rules, storage
from lazyxla._frontend.layout import layout_of
from lazyxla._frontend.plans import is_input
from lazyxla._frontend.sizes import in_graph, padded
from lazyxla._frontend.sizes.expr import Dim, Dims, Expr
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.shape_checks import valid_size
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, from_torch
from lazyxla._ir.nested import flatten, map_to_lists
from lazyxla._lowering import schemas
from lazyxla._lowering.padding.table import varying_positions
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._torch_private import OpOverload


class _Parameter(NamedTuple):
    """What becomes of one argument."""

    #: For an input of the node, the table of its Python numbers.
    numbers: scalars.Table | None
    #: PyTorch must see each value.
    is_checked: bool
    #: It holds the sizes of a tensor.
    is_size: bool
    #: It may be a dynamic size.
    may_vary: bool


class Form:
    """`op`, which is the op that has the lowering `name` or its in-place form."""

    def __init__(self, op: OpOverload, name: str) -> None:
        self.op, self.name, self.lowered_op = op, name, _torch_private.find_op(name)
        self.declaration = declared = size_rules.declaration_of(name)
        self.size_rule = declared.rule if declared else None
        lowering, sizes = LOWERINGS[name], declared.sizes if declared else ()
        vouched = (*sizes, *declared.numbers) if declared else ()
        self.parameters: dict[str, _Parameter] = {}
        pairs = zip(_torch_private.schema(op).arguments, _torch_private.schema(self.lowered_op).arguments)
        for position, (own, argument) in enumerate(pairs):
            is_checked, is_vouched = argument.name in lowering.checked, argument.name in vouched
            if is_input(argument, name):
                table = scalars.INDEX if is_checked else scalars.ARGUMENT
                table = scalars.EXPONENT if argument.name in lowering.specialized else table
                self.parameters[own.name] = _Parameter(table, is_checked, False, is_vouched or not is_checked)
            else:
                may_vary = is_vouched and position in varying_positions(name)
                self.parameters[own.name] = _Parameter(None, True, argument.name in sizes, may_vary)


form_of = functools.cache(Form)


class DynamicCall:
    """The given arguments by name, with a `Padded` for each tensor and an expression for each dynamic size."""

    def __init__(self, form: Form, arguments: dict[str, Any]) -> None:
        self.form, self.arguments = form, arguments

    @classmethod
    def of(cls, form: Form, given: dict[str, object]) -> "DynamicCall":
        arguments = {name: _described(given[name]) for name in form.parameters if name in given}
        for name, value in arguments.items():
            if type(value) is Padded:
                continue
            parameter = form.parameters[name]
            for number in (item for item in flatten([value]) if isinstance(item, Expr)):
                if not parameter.may_vary:
                    raise NoRule
                if parameter.is_size:
                    valid_size(number)
        return cls(form, arguments)

    def tensors(self) -> list[Padded]:
        return [value for value in flatten(self.arguments.values()) if type(value) is Padded]

    def integers(self) -> Iterator[tuple[Dim, bool]]:
        """Its tensors' sizes, and its integers that may vary but are no inputs, each with whether it is a size."""
        for name, value in self.arguments.items():
            parameter = self.form.parameters[name]
            for item in flatten([value]):
                if type(item) is Padded:
                    yield from ((size, True) for size in item.shape)
                elif parameter.numbers is None and parameter.may_vary:
                    yield item, parameter.is_size

    def dynamic_sizes(self) -> list[Expr]:
        return [size for size in dict(self.integers()) if isinstance(size, Expr)]

    def replacing(self, sizes: Mapping[Dim, Dim], resize: Callable[[Padded, Dims], Padded]) -> "DynamicCall":
        """The call with other expressions, or plain integers, for some dynamic sizes."""

        def replaced(value: object) -> object:
            if type(value) is Padded:
                return resize(value, tuple(sizes.get(size, size) for size in value.shape))
            return sizes.get(value, value) if isinstance(value, Expr) else value

        return DynamicCall(self.form, dict(zip(self.arguments, map_to_lists(replaced, self.arguments.values()))))

    def apply_size_rule(self) -> tuple[Dims, Sequence[size_rules.Requirement]]:
        """The sizes that the op's size rule computes, and what it requires of the dynamic ones."""
        if self.form.size_rule is None:
            return (), ()
        bound = schemas.bind(self.form.op, (), self.arguments)
        return size_rules.apply_to_dynamic(self.form.size_rule, bound, list(map(_as_shapes, bound.values())))

    def signature(self, computed: Dims) -> tuple[tuple[object, ...], list[Expr]]:
        """What all calls with one plan have in common, and this call's distinct dynamic sizes."""
        places: dict[Expr, int] = {}

        def of_size(size: Dim) -> object:
            return (places.setdefault(size, len(places)), size.low > 0, size.high) if isinstance(size, Expr) else size

        key: list[object] = [self.form, torch.get_default_dtype(), *map(of_size, computed)]
        for name, value in self.arguments.items():
            parameter = self.form.parameters[name]
            key.append(name)
            for item in value if type(value) is list else (value,):
                if type(item) is Padded:
                    key += item.layout, *map(of_size, item.shape)
                elif isinstance(item, Expr):
                    key.append(item.kind if parameter.numbers else of_size(item))
                elif isinstance(item, Tensor | torch.Generator):
                    key.append(isinstance(item, Tensor) and layout_of(item))
                else:
                    key += type(item), item if parameter.is_checked or item is None else scalars.range_of(item)
        return tuple(key), list(places)

    def inputs(self) -> list[Node]:
        """Those of the node, but for a seed and the dynamic sizes."""
        nodes = []
        for name, value in self.arguments.items():
            if table := self.form.parameters[name].numbers:
                nodes += [value.node] if type(value) is Padded else [_as_input(x, table) for x in flatten([value])]
        return nodes


def _described(value: object) -> object:
    if type(value) is list or type(value) is tuple:
        return list(map(_described, value))
    if isinstance(value, SYMBOLIC):
        return from_torch(value)
    if not isinstance(value, Tensor) or (value.is_cpu and value.dim() == 0):
        return value
    found = padded.read(value)
    if found.layout.numel == 0 and 0 not in found.shape:
        raise NoRule
    return found


def _as_shapes(value: object) -> object:
    if type(value) is list:
        return tuple(map(_as_shapes, value))
    return tuple(value.shape) if isinstance(value, Padded | Tensor) else value


def _as_input(value: Any, table: scalars.Table) -> Node:
    if type(value) is Padded:
        return value.node
    if isinstance(value, Tensor):
        return storage.read(value)[1]
    return in_graph.node_of(value) if isinstance(value, Expr) else scalars.number(value, table)
