"""A graph as text, in the manner of PyTorch/XLA's IR dumps."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from lazyxla._ir.graph import Graph
from lazyxla._ir.op import Constant, Number, Op, fill_template

_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "s", "complex": "c", "bool": "pred"}


def render(graph: Graph, numbers: Mapping[int, Number], shapes: Mapping[int, Sequence[object]]) -> str:
    """One line for each value that the outputs need, such as `%1 = f32[3] aten::neg(%0), ROOT=0`.

    Args:
        numbers: the value of each Python number, by position.
        shapes: the sizes to show for the values that are padded, by position.
    """
    names: dict[int, str] = {}
    lines = []
    for position in _depth_first(graph):
        instruction = graph.instructions[position]
        names[position] = f"%{len(names)}"
        inputs = [str(numbers[position])] if position in numbers else [names[source] for source in instruction.inputs]
        arguments = inputs if position in numbers else _arguments(instruction.op, iter(inputs))
        roots = "".join(f", ROOT={index}" for index, output in enumerate(graph.outputs) if output == position)
        result = _result_type(instruction.op, shapes.get(position))
        lines.append(f"  {names[position]} = {result} {instruction.op.name}({', '.join(arguments)}){roots}\n")
    return f"IR {{\n{''.join(lines)}}}\n"


def _depth_first(graph: Graph) -> Iterator[int]:
    """The positions that the outputs need, each after its inputs. A long loop's graph is too deep for recursion."""
    done: set[int] = set()
    stack = list(reversed(graph.outputs))
    while stack:
        if missing := [source for source in graph.instructions[stack[-1]].inputs if source not in done]:
            stack += reversed(missing)
        elif (position := stack.pop()) not in done:
            done.add(position)
            yield position


def _type_text(dtype: torch.dtype, sizes: Sequence[object]) -> str:
    name = str(dtype).removeprefix("torch.")
    prefix = next(prefix for prefix in _PREFIXES if name.startswith(prefix))
    return f"{_PREFIXES[prefix]}{name.removeprefix(prefix)}[{','.join(map(str, sizes))}]"


def _result_type(op: Op, shape: Sequence[object] | None) -> str:
    if op.has_one_result:
        return _type_text(op.spec.dtype, op.spec.shape if shape is None else shape)
    return f"({', '.join(_result_type(pick, None) for pick in op.picks)})"


def _arguments(op: Op, inputs: Iterator[str]) -> list[str]:
    def show(arg: object) -> str:
        return f"[{', '.join(map(show, arg))}]" if type(arg) is list else str(arg)

    filled = fill_template(
        op.args, next_input=lambda _: next(inputs), like=lambda x: _type_text(x.dtype, x.shape), constant=Constant
    )
    # A pick's input has no place in its template.
    return [*map(show, filled), *inputs]
