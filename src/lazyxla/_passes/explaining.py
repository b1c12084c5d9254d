"""What the planner has decided, in words for `explain`."""

from collections.abc import Collection, Iterable, Mapping

from lazyxla._diagnostics.events import PaddingUse
from lazyxla._ir.difference import FEWER_VALUES, Difference
from lazyxla._ir.graph import Graph
from lazyxla._ir.padding import PaddedSpec, Variable
from lazyxla._passes.family import Choice, Unpadded
from lazyxla._passes.padding import PaddedGraph

_MOST_SHOWN = 3
_IT_PAYS = "None is needed: the program saves more than it costs."

NEVER_REPEATS = Difference(
    "this line launches a graph of another structure each time, so its graphs run op by op",
    "None is needed for the compiles to stop. For speed, make the steps alike, as by padding a loop to one length.",
    settles=True,
)

#: Why a graph whose skeleton is known gets a program for its exact sizes.
CAUSES_OF_EXACT = {
    Unpadded.STEADY: Difference(
        "the sizes have stopped changing, so they get a program with no padding", _IT_PAYS, settles=True
    ),
    Unpadded.FREQUENT: Difference(
        "these sizes keep coming back, so they get a program with no padding", _IT_PAYS, settles=True
    ),
    Unpadded.TOO_LARGE: Difference(
        "the graph does not fit in memory when it is padded, so it is compiled for its exact sizes",
        "Make the batch smaller, or pad it yourself to a few sizes that fit.",
    ),
}


def _shape(spec: PaddedSpec) -> str:
    return f"[{', '.join(f'<={size.bound}' if isinstance(size, Variable) else str(size) for size in spec.shape)}]"


def _listed(items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(items))
    others = len(distinct) - _MOST_SHOWN
    return ", ".join(distinct[:_MOST_SHOWN]) + (f" and {others} more" if others > 0 else "")


def dynamic_sizes(padded: PaddedGraph) -> str:
    """Such as "input 0 is [8, <=64]". Where no input is padded, it names the ops that bring the new sizes in."""
    graph = padded.graph
    inputs = {_shape(spec): graph.arrays.index(at) for at, spec in reversed(list(padded.padded_inputs()))}
    if inputs:
        return _listed(f"input {index} is {shape}" for shape, index in reversed(inputs.items()))
    sources = [
        at for at in padded.padded if not any(source in padded.padded for source in graph.instructions[at].inputs)
    ]
    if sources:
        return _listed(f"{_name(padded, at)} is {_shape(padded.padded[at])}" for at in sources)
    return _listed(f"{_name(padded, at)} takes its integers as arguments" for at in _users_of_variables(padded))


def _users_of_variables(padded: PaddedGraph) -> list[int]:
    instructions = enumerate(padded.graph.instructions)
    return [at for at, instruction in instructions if max(instruction.inputs, default=0) >= padded.first_variable]


def _name(padded: PaddedGraph, position: int) -> str:
    name = padded.graph.ops[padded.graph.call_behind(position)].name
    return "a view" if name in ("xla::view", "xla::update_view") else name


def cause_of_compile(choice: Choice) -> Difference:
    padded = choice.version.padded
    share = f"; at the present sizes {choice.padding_share:.0%} of the work is padding" * bool(padded.padded)
    reason = f"the graph came back with other integers, and is compiled for a range: {dynamic_sizes(padded)}{share}"
    remedy = "None is needed: the program serves every size up to its bounds."
    return Difference(
        reason, remedy, _users_of_variables(padded)[0] if _users_of_variables(padded) else None, settles=True
    )


def cause_of_obstacle(graph: Graph, obstacles: Mapping[int, str]) -> Difference:
    position = min(obstacles)
    reason = f"{graph.ops[position].name} runs at its exact sizes, because {obstacles[position]}"
    return Difference(reason, "It compiles for each new size. Give it operands of a few fixed sizes.", position)


def cause_of_constants(graph: Graph, positions: Collection[int]) -> Difference:
    position = min(positions)
    reason = f"a Python constant given to {graph.ops[position].name} keeps changing, so the op runs alone"
    return Difference(reason, FEWER_VALUES, position)


def padding_of_launch(choice: Choice) -> PaddingUse:
    padded, work, cost = choice.version
    return PaddingUse(dynamic_sizes(padded), cost, cost - work(choice.values))
