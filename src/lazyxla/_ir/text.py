"""The graph as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from lazyxla._ir.node import NUMBER, Like, Node, Spec

_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "s", "complex": "c", "bool": "pred"}


def type_text(dtype: Any, sizes: Sequence[Any]) -> str:
    name = str(dtype).removeprefix("torch.")
    prefix = next(prefix for prefix in _PREFIXES if name.startswith(prefix))
    return f"{_PREFIXES[prefix]}{name.removeprefix(prefix)}[{','.join(map(str, sizes))}]"


def render(roots: Sequence[Node], shapes: Mapping[Node, Sequence[Any]]) -> str:
    """One line for each node that `roots` need. `shapes` has the sizes to show for nodes that are padded."""
    names: dict[Node, str] = {}
    lines = []
    stack = list(reversed(roots))
    while stack:
        node = stack[-1]
        missing = [source for source in node.inputs if source not in names]
        if missing:
            stack += reversed(missing)
        elif stack.pop() not in names:
            names[node] = f"%{len(names)}"
            marks = "".join(f", ROOT={index}" for index, root in enumerate(roots) if root is node)
            lines.append(f"  {names[node]} = {_line(node, names, shapes)}{marks}\n")
    return f"IR {{\n{''.join(lines)}}}\n"


def _line(node: Node, names: Mapping[Node, str], shapes: Mapping[Node, Sequence[Any]]) -> str:
    op, inputs = node.op, (names[source] for source in node.inputs)

    def show(arg: Any) -> str:
        if isinstance(arg, Spec):
            return next(inputs)
        if isinstance(arg, Like):
            return type_text(arg.spec.dtype, arg.spec.shape)
        return f"[{', '.join(map(show, arg))}]" if type(arg) is tuple else str(arg)

    results = [op.spec] if op.spec else [pick.spec for pick in op.picks]
    types = ", ".join(type_text(spec.dtype, shapes.get(node, spec.shape)) for spec in results)
    arguments = [str(node.value)] if op.name == NUMBER else [*map(show, op.args), *inputs]
    return f"{types if op.spec else f'({types})'} {op.name}({', '.join(arguments)})"
