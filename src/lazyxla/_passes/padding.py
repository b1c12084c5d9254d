"""The pass that turns a graph at one size into a graph for a range of sizes."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from lazyxla._errors import LoweringWarning
from lazyxla._ir.graph import Graph
from lazyxla._ir.nested import flatten
from lazyxla._ir.numbers import NumberRole, number_op
from lazyxla._ir.op import NUMBER, Op, intern
from lazyxla._ir.padding import VARIABLE, Extent, PaddedSpec, Padding, Variable, padded_op
from lazyxla._lowering.options import CompileOptions
from lazyxla._lowering.registry import Unsupported
from lazyxla._lowering.trace import traced_op
from lazyxla._passes.bounds import Bounds
from lazyxla._passes.skeleton import Skeleton, map_integers
from lazyxla._passes.variables import FIXED, Variables
from lazyxla._passes.work import Work

_VARIABLE_LEAF = intern(NUMBER, (NumberRole.ARGUMENT,), (VARIABLE,))

#: An op, and the variable of each of its integers.
_Labelled = tuple[Op, tuple[int, ...]]


def _labelled(skeleton: Skeleton, variables: Variables) -> list[_Labelled]:
    labels = variables.labels.tolist()
    return [(op, tuple(labels[span])) for op, span in zip(skeleton.graph.ops, skeleton.spans())]


def _with_variables(op: Op, labels: Sequence[int], bounds: Bounds, keeps_bounded: bool = True) -> Padding:
    remaining = iter(labels)

    def own_or_variable(own: int, is_size: bool) -> Extent:
        return own if (label := next(remaining)) == FIXED else Variable(label, bounds[label])

    return map_integers(op, own_or_variable, keeps_bounded)


def work_of(skeleton: Skeleton, variables: Variables, platform: str) -> Work:
    """The cost of the skeleton's graphs, in terms of these variables."""
    unbounded, ops = (None,) * len(variables), Counter(_labelled(skeleton, variables))
    # A size that the user has bounded always costs its bound.
    types = [
        (op.name, _with_variables(op, labels, unbounded, keeps_bounded=False), n) for (op, labels), n in ops.items()
    ]
    return Work(types, platform)


class PaddedGraph:
    """A graph whose variable sizes are padded to bounds.

    Each value keeps its position in the exact graph. A leaf for each variable follows them all.

    Args:
        moving: the positions of the Python numbers that have changed, and so must not be compiled in.
    """

    def __init__(
        self, skeleton: Skeleton, variables: Variables, bounds: Bounds, moving: Collection[int], options: CompileOptions
    ) -> None:
        exact, self.variables, self.bounds = skeleton.graph, variables, bounds
        #: The position of the first variable's leaf.
        self.first_variable = len(exact.ops)
        #: By position, the types of the padded inputs and results.
        self.padded: dict[int, PaddedSpec] = {}
        #: By position, why an op has to run at its exact shape. If any has, the graph cannot be compiled.
        self.obstacles: dict[int, str] = {}
        labelled = _labelled(skeleton, variables)
        distinct = {each: _PaddedOp(*each, bounds, options) for each in set(labelled) if set(each[1]) - {FIXED}}
        ops, edges = list(exact.ops), list[int]()
        for position, instruction in enumerate(exact.instructions):
            if position in moving:
                ops[position] = number_op(instruction.op.spec.dtype, NumberRole.ARGUMENT)
            if (padded := distinct.get(labelled[position])) is None:
                edges += instruction.inputs
            else:
                ops[position] = padded.op
                # An op with bounded sizes has had inputs for those all along.
                tensors = padded.op.arity - len(padded.variables)
                bounded = instruction.inputs[tensors:]
                edges += instruction.inputs[:tensors]
                edges += [bounded[~index] if index < 0 else self.first_variable + index for index in padded.variables]
                if padded.result:
                    self.padded[position] = padded.result
                if padded.obstacle:
                    self.obstacles[position] = padded.obstacle
        self.graph = Graph((*ops, *[_VARIABLE_LEAF] * len(variables)), tuple(edges), exact.outputs, exact.writes)

    def padded_inputs(self) -> Iterator[tuple[int, PaddedSpec]]:
        return ((position, spec) for position, spec in self.padded.items() if self.graph.ops[position].is_leaf)


class _PaddedOp:
    def __init__(self, exact: Op, labels: Sequence[int], bounds: Bounds, options: CompileOptions) -> None:
        padding = _with_variables(exact, labels, bounds)
        #: Its type, if it has one result and that is padded.
        self.result: PaddedSpec | None = None
        self.obstacle: str | None = None
        self.variables: list[int] = []
        if exact.has_one_result:
            (only,) = flatten(padding.outs)
            self.result = only if Variable in map(type, only.shape) else None
        if not exact.is_call:
            assert self.result is not None
            self.op = intern(exact.name, exact.args, (self.result.at_bounds(),))
        else:
            self.op, self.variables = padded_op(exact.name, padding)
            self.obstacle = _why_not(self.op, options)


def _why_not(op: Op, options: CompileOptions) -> str | None:
    """Traces a padded op, for the compile to use, and gives the reason if its rule declines."""
    try:
        traced_op(op.name, op.args, op.outs, options)
    except Unsupported as refusal:
        return str(refusal)
    except Exception as error:
        warning = LoweringWarning(f"{op.name} is not padded, because its rule failed: {type(error).__name__}: {error}")
        warning.__cause__ = error
        warnings.warn(warning, stacklevel=2)
        return "its rule for padding failed"
    return None
